"""A pretrained Hugging Face decoder-only model as a generator.

The memory is the prompt's keys and values, from the library's cache. They are computed once, with gradients, and all of
the prompt's samples share them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.errors import InputError
from common.models.generator import NEVER, Tensors, frozen
from common.models.hugging_face import Pretrained, as_cache, as_state
from common.padding import END, FIRST_WORD, PAD, START, trim


class DecoderOnly(Pretrained):
    """START stands for the prompt's last token, which is read again as the first step.

    END is the tokeniser's end token. The model's other end tokens are written like words, and then END must follow.
    """

    _AUTO_CLASS = "AutoModelForCausalLM"
    _other_ends: Tensor

    def __init__(self, subwords: Subwords, init: Checkpoint | None) -> None:
        super().__init__(subwords, init)
        other_ends = torch.tensor(subwords.ends[1:], dtype=torch.long) + FIRST_WORD
        self.register_buffer("_other_ends", other_ends, persistent=False)
        if not init:
            self._check_against_plain_forward()

    def _set_up_decoder(self) -> Tensor:
        self._end = self.subwords.ends[0]
        forbidden = torch.arange(self.network.get_output_embeddings().out_features) >= len(self.subwords.tokenizer)
        forbidden[self._end] = True  # END stands for it
        return forbidden

    def _check_against_plain_forward(self) -> None:
        """Refuse a model whose state is more than keys and values, as that of a recurrence is."""
        refusal = InputError(
            f"--model {self.subwords.model}: seqrl cannot run this {self.subwords.config.model_type} model. "
            "Name one with plain causal attention, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        allowed = (self.never[FIRST_WORD:] == 0).nonzero()[:, 0]
        words = [i for i in allowed[-100:].tolist() if i not in self.subwords.ends]
        ids = torch.tensor((10 * words)[:10]).view(2, 5)

        # The second prompt is a token shorter, so it is padded.
        prompts = ids[:, :3] + FIRST_WORD
        prompts[1] = pad(prompts[1, 1:], (0, 1), value=PAD)
        previous = pad(ids[:, 3:] + FIRST_WORD, (1, 0), value=START)
        try:
            with frozen(self):
                plain = [self.network(input_ids=row[None], use_cache=False).logits for row in (ids[0], ids[1, 1:])]
                expected = torch.cat([logits[:, -3:, allowed] for logits in plain])
                ours = self(self.encode(prompts), previous)[..., allowed + FIRST_WORD]
        except Exception as error:  # an architecture that we do not know can raise nearly anything
            raise refusal from error
        if not (ours - expected).abs().max() < 1e-3 * expected.abs().max():
            raise refusal

    def _read(self, network: Any, ids: Tensor, mask: Tensor, cache: Any) -> Any:
        """The network's output for `ids` [N, T], which are the last of the tokens that `mask` covers."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        options = {self._cache_argument: cache}
        return network(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, **options)

    def encode(self, inputs: Tensor) -> Tensors:
        # The padding goes to the left, so that every output follows its prompt directly.
        prompts = trim(inputs).long()
        prompts = prompts.gather(1, (prompts != PAD).argsort(dim=1, stable=True))
        mask = (prompts != PAD).long()
        ids = (prompts - FIRST_WORD).clamp(min=0)

        cache = as_cache({}, "self")
        self._read(self.network.base_model, ids, mask, cache)
        before_last = {name: x[:, :, :-1] for name, x in as_state(cache, "self").items()}
        return {"last id": ids[:, -1:], "mask": mask[:, :-1], **before_last}

    def _continue(self, memory: Tensors, previous: Tensor, steps: int, cache: Any) -> Tensors:
        """The `outputs` after `previous` [N, T], which are the latest of so many `steps`."""
        ids = (previous.long() - FIRST_WORD).clamp(min=0)
        ids = torch.where(previous == START, memory["last id"], ids)
        mask = pad(memory["mask"], (0, steps), value=1)
        logits = self._read(self.network, ids, mask, cache).logits
        return {"logits": logits, "has ended": (previous[..., None] == self._other_ends).any(2)}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {name: x for name, x in memory.items() if name.startswith("self ")}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        cache = as_cache(state, "self")
        outputs = self._continue(memory, previous[:, None], position + 1, cache)
        return self.to_logits(outputs)[:, 0], as_state(cache, "self")

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        return self._continue(memory, previous, previous.shape[1], as_cache(memory, "self"))

    def to_logits(self, outputs: Tensors) -> Tensor:
        logits = super().to_logits(outputs)
        if len(self._other_ends):
            is_end = torch.arange(logits.shape[-1], device=logits.device) == END
            logits = logits.masked_fill(outputs["has ended"][..., None] & ~is_end, NEVER)
        return logits

    def _generation_options(self, forbidden: list[int], max_length: int | None, mask_repeats: bool) -> dict[str, Any]:
        if mask_repeats:  # a ban would cover the prompt's tokens too
            self._warn_of_repeats()
        return {"eos_token_id": self.subwords.ends, "pad_token_id": self._end, "suppress_tokens": forbidden or None}


def pretrained_class(subwords: Subwords) -> type[Pretrained]:
    """The generator for this kind of model."""
    return Pretrained if subwords.config.is_encoder_decoder else DecoderOnly
