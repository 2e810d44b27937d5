"""The network of --model, as transformers builds it: how it is loaded, what checkpoints hold of it, what it may write.

All ids here are the model's own.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint import Checkpoint
from common.data.subwords import VLM_CLASS, Subwords
from common.errors import InputError
from common.hub import Network, load_model, loading
from common.models.lora import add_lora

_PREFIX = "network."  # of the weights' names in a checkpoint
_CHECKSUM = "base_checksum"


def checksum(weights: Iterable[Tensor]) -> Tensor:
    """The sum of the weights' bit patterns in float32."""
    total = torch.tensor(0)
    for weight in weights:
        bits = weight.float().view(torch.int32)
        total += bits.sum(dtype=torch.int32).cpu()
    return total


class Weights(nn.Module):
    """A network as checkpoints hold it. With LoRA, a checksum stands in for the frozen weights."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = super().state_dict(*arguments, **options)
        if not hasattr(self.network, _CHECKSUM):
            return state
        trained = {name: x for name, x in state.items() if ".lora_" in name or not name.startswith(_PREFIX)}
        return trained | {_CHECKSUM: self.network.base_checksum}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if state_dict.keys() != self.state_dict().keys():
            raise ValueError("it has other weights")
        if _CHECKSUM in state_dict and state_dict[_CHECKSUM] != self.network.base_checksum:
            raise InputError(
                f"--model {self.network.name_or_path}: its weights are not those that the checkpoint's LoRA adapters "
                "were trained on"
            )
        return super().load_state_dict(state_dict, strict=False)


def load_network(subwords: Subwords, start: Checkpoint | None = None, bf16: bool = False) -> Network:
    """The model that `subwords` describes, on the host and in eval mode, with the weights of `start` if it has any.

    Trained weights are float32. With LoRA and `bf16`, the frozen ones are bfloat16. Only LoRA needs the original
    model beside a checkpoint.
    """
    saved = start.states.get("generator") if start else None
    with loading("--model", subwords.model) as transformers:
        if subwords.lora:
            network = _load_with_lora(subwords, bf16)
        elif saved:
            auto_class = getattr(transformers, subwords.auto_class)
            network = auto_class.from_config(subwords.config, dtype=torch.float32, trust_remote_code=False)
            _untie_as_saved(network, saved)
        else:
            network = load_model(subwords.auto_class, subwords.model).requires_grad_()

        # Sinusoidal position tables, such as Marian's, are constants.
        for module in network.modules():
            if "Sinusoidal" in type(module).__name__:
                module.requires_grad_(False)
        for weight in vision_weights(network, subwords):
            weight.requires_grad_(False)
    if subwords.processor and "mm_encoder_outputs" not in inspect.signature(network.forward).parameters:
        raise InputError(f"--model {subwords.model}: its forward pass cannot take photos that are already encoded")
    if start and saved:  # a generator's class may have added weights, which are not the network's
        saved = {name: x for name, x in saved.items() if name.startswith((_PREFIX, _CHECKSUM))}
        replace(start, states={"generator": saved}).restore(generator=Weights(network))
    return network.eval()


def _load_with_lora(subwords: Subwords, bf16: bool) -> Network:
    network = load_model(subwords.auto_class, subwords.lora["base"], dtype="auto" if bf16 else torch.float32)
    network.name_or_path = subwords.lora["base"]  # for an adapter, the library has the name of the model beneath it
    network.base_checksum = checksum(network.parameters())
    language_model = network.get_decoder() if subwords.auto_class == VLM_CLASS else network
    add_lora(network, subwords.lora["rank"], language_model)
    for weight in network.parameters():
        is_halved = bf16 and not weight.requires_grad
        weight.data = weight.data.to(torch.bfloat16 if is_halved else torch.float32)
    return network


def _untie_as_saved(network: Network, saved: Mapping[str, Tensor]) -> None:
    """Flan-T5's configuration ties the output layer to the embeddings, though their weights differ."""
    layer = network.get_output_embeddings()
    parameters = network.named_parameters(remove_duplicate=False)
    tied = [_PREFIX + name for name, weight in parameters if weight is layer.weight]
    if not all(name in saved for name in tied):
        return
    first, last = saved[tied[0]], saved[tied[-1]]
    if not torch.equal(first, last):
        layer.weight = nn.Parameter(layer.weight.detach().clone())


def vision_weights(network: Network, subwords: Subwords) -> list[nn.Parameter]:
    """Those of a vision-language model's vision tower and projector. Other models have none."""
    if subwords.auto_class != VLM_CLASS:
        return []
    language = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    return [weight for weight in network.parameters() if weight not in language]


def forbidden_tokens(network: Network, subwords: Subwords) -> Tensor:
    """[V], on the host: True for each token that an output must not hold. The end tokens are allowed."""
    tokenizer = subwords.tokenizer
    vocab_size = len(network.get_output_embeddings().weight)
    forbidden = torch.arange(vocab_size) >= len(tokenizer)  # these ids have no text
    if network.config.is_encoder_decoder:
        forbidden[tokenizer.all_special_ids] = True
        forbidden[tokenizer(text_target="").input_ids] = False  # BART, for one, opens every output with a special token
        forbidden[list(subwords.language_tags.values())] = True
        forbidden[subwords.end] = False
    if subwords.processor:
        for name in ("image_token_id", "video_token_id", "audio_token_id"):
            if placeholder := getattr(network.config, name, None):  # in an output, it would ask for another photo
                forbidden[placeholder : placeholder + 1] = True  # a slice, as the id may lie past the vocabulary
    return forbidden


def decoder_opening(network: Network, subwords: Subwords) -> list[int]:
    """What an encoder-decoder's decoder reads before an output: its start token, and in some a language tag."""
    empty_output = subwords.tokenizer(text_target="").input_ids
    tag = [] if subwords.target_tag is None else [subwords.target_tag]
    if tag and empty_output[-1:] == tag:  # mBART's tag closes the labels and starts the decoder
        return tag
    start = getattr(network.config, "decoder_start_token_id", None)
    if start is None:  # mBART-50 and T5Gemma work it out from the labels
        labels = torch.tensor([[*empty_output, subwords.end]])
        start = int(network.prepare_decoder_input_ids_from_labels(labels)[0, 0])
    return [start, *tag]
