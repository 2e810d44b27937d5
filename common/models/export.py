"""A run's model/ folder, which transformers and peft load without seqrl."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from common import ranks
from common.data.subwords import Subwords
from common.errors import InputError, require, warn
from common.hub import Network
from common.models.hugging_face import decoder_opening, forbidden_tokens
from common.models.lora import merge_lora, save_lora


def export(
    network: Network,
    subwords: Subwords,
    folder: Path,
    max_length: int,
    beam_size: int = 1,
    mask_repeats: bool = False,
    merged: bool = True,
) -> None:
    """Save the whole model in float32, so that its `generate` decodes as the run's evaluation did.

    LoRA adapters are merged into it, and are also saved alone in `folder`/adapter. Without `merged`, only they are.
    No copy is made: the network itself moves to the host, and is merged there. So export after all training.
    """
    if ranks.rank():
        return
    network.zero_grad()
    network.cpu()
    generation_config = generation_rules(network, subwords, max_length, beam_size, mask_repeats)

    with _writing(folder):
        if subwords.lora:
            adapter = folder / "adapter"
            if save_lora(network, subwords.lora["base"], adapter):
                generation_config.save_pretrained(adapter)
                subwords.save(adapter)
                if not merged:
                    return
            else:
                warn(f"--model {subwords.model} is not a plain LoRA adapter, so only the merged model is exported")

        merge_lora(network.to(torch.float32))
        network.generation_config = generation_config
        network._keys_to_ignore_on_save = None  # Marian's position tables, which older checkpoints have trained
        network.save_pretrained(folder)
        subwords.save(folder)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """safetensors and tokenizers report a failed write with exceptions of their own, the latter with a bare one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)  # given a file, transformers would only log an error
        yield
    except InputError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{folder}: cannot write the model ({first_line})") from error


def generation_rules(network: Network, subwords: Subwords, max_length: int, beam_size: int, mask_repeats: bool) -> Any:
    """The rules of our decoding. The base model's own, such as a minimum length or an n-gram ban, are left out."""
    config = require("transformers").GenerationConfig(num_beams=beam_size, max_new_tokens=max_length)
    forbidden = forbidden_tokens(network, subwords).nonzero()[:, 0].tolist()
    if beam_size > 1:
        config.length_penalty = 0.0
        config.renormalize_logits = True

    if network.config.is_encoder_decoder:
        start, *tag = decoder_opening(network, subwords)
        config.decoder_start_token_id = start
        config.eos_token_id = subwords.end
        config.pad_token_id = subwords.tokenizer.pad_token_id
        if tag:  # it is forced, as one more token. A "bad word" can be forced, and a suppressed token cannot
            forbidden.remove(tag[0])
            config.forced_bos_token_id = tag[0]
            config.bad_words_ids = [tag]
            config.max_new_tokens += 1
    else:
        config.eos_token_id = subwords.ends
        config.pad_token_id = subwords.end
    config.suppress_tokens = forbidden or None

    # The library's ban on repeats also covers a prompt's tokens, and the start token, which is BART's end token.
    if mask_repeats and config.decoder_start_token_id in forbidden:
        config.no_repeat_ngram_size = 1
    elif mask_repeats:
        warn("the exported model may repeat tokens. Its generation config cannot express --mask-repeats")
    return config
