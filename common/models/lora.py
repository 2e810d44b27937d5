"""LoRA (Hu et al., 2021) through peft: a network's weights stay frozen, and each linear layer gets a small adapter."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from common.errors import require
from common.models.frozen_linear import frozen_linear, packed_linear, suits_onednn
from common.models.generator import Tensors, in_rollout, once_per_rollout

_ADAPTER = "default"  # peft's name for a network's only adapter
_SMALL_MODEL = 2**28  # weights, which take 1 GiB


def _matrices(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """W [out, in], A [rank, in] and B [out, rank]"""
    weight = layer.base_layer.weight
    if layer.fan_in_fan_out:
        weight = weight.T
    return weight, layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight


def _forward(layer: Any, x: Tensor) -> Tensor:
    """What peft's layer computes, W x + B A x, in fewer and faster operations."""
    weight, a, b = _matrices(layer)
    rows = x.flatten(0, -2)
    y = torch.addmm(frozen_linear(rows, weight, layer.base_layer.bias), linear(rows, a), b.T)
    return y.view(*x.shape[:-1], -1)


@once_per_rollout
def _for_decoding(layer: Any) -> Callable[[Tensor], Tensor]:
    weight, a, b = _matrices(layer)
    if not suits_onednn(a, weight):
        return partial(_forward, layer)
    return packed_linear(torch.addmm(weight, b, a), layer.base_layer.bias)


def _forward_of_small_model(layer: Any, x: Tensor) -> Tensor:
    """On a CPU, decoding is much faster with W + B A as one matrix. That copy lasts for one rollout."""
    if in_rollout():
        return _for_decoding(layer)(x)
    return _forward(layer, x)


def add_adapters(network: Any, rank: int) -> None:
    """In place, on every linear layer but the output layer. Their scale, alpha / rank, is 1, and they start at 0."""
    peft = require("peft", "pretrained")
    transposed = require("transformers.pytorch_utils", "pretrained").Conv1D  # GPT-2's linear layer

    # peft's "all-linear" would also take the tables of a mixture of experts, which `merged` does not know.
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, (nn.Linear, transposed))}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=[name for name, layer in layers.items() if layer is not network.get_output_embeddings()],
        task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(layer, transposed) for layer in layers.values()),
    )
    peft.inject_adapter_in_model(config, network, _ADAPTER)

    forward = _forward_of_small_model if network.num_parameters() <= _SMALL_MODEL else _forward
    for layer in network.modules():
        if isinstance(layer, peft.tuners.lora.ParamWrapper):
            raise ValueError("LoRA would adapt its experts, which seqrl cannot export. Set --lora-rank 0")
        if isinstance(layer, peft.tuners.lora.Linear) and type(layer.base_layer) in (nn.Linear, transposed):
            layer.forward = MethodType(forward, layer)


def checksum(network: Any) -> Tensor:
    """The sum of the weights' bit patterns. It tells whether saved adapters belong to this network."""
    sums = [weight.detach().view(torch.int32).sum(dtype=torch.int32) for weight in network.parameters()]
    return torch.stack(sums).sum()


def merged(network: Any, state: Tensors) -> Tensors:
    """The network's `state` as that of a network without adapters, which computes the same."""
    plain = {name.replace(".base_layer.", "."): weight for name, weight in state.items() if ".lora_" not in name}
    for name, layer in network.named_modules():
        if hasattr(layer, "lora_A"):
            change = layer.get_delta_weight(_ADAPTER).detach().cpu()
            plain[f"{name}.weight"] = plain[f"{name}.weight"] + change
    return plain


def save_adapters(network: Any, folder: Path, base: str) -> None:
    """In peft's format. `base` is the name or folder of the model that they adapt."""
    config = dataclasses.replace(network.peft_config[_ADAPTER], base_model_name_or_path=base, inference_mode=True)
    config.save_pretrained(str(folder))
    weights = require("peft", "pretrained").get_peft_model_state_dict(network, save_embedding_layers=False)
    named = {f"base_model.model.{name}": weight.cpu() for name, weight in weights.items()}
    require("safetensors.torch", "pretrained").save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
