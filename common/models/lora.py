"""LoRA (Hu et al., 2021) through peft: the model's weights stay frozen, and each linear layer gets a small adapter."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import require
from common.hub import Network, adapted_model

# By the name of each adapted layer: A [rank, in] and B [out, rank]. The layer's weight changes by B @ A.
Factors = dict[str, tuple[Tensor, Tensor]]

_ADAPTER = "default"  # peft's name for a network's only adapter
_PREFIX = "base_model.model."  # of the names in peft's files

# An adapter that sets no other field of peft's LoraConfig is only a scaled B @ A for each of its layers.
_PLAIN_FIELDS = (
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "task_type", "inference_mode", "auto_mapping", "peft_version"),
)


def _config(network: Network, layers: list[str], rank: int) -> Any:
    """For adapters on the layers of these names, with a scale of 1."""
    transposed = require("transformers.pytorch_utils").Conv1D  # GPT-2's linear layer
    return require("peft").LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=layers,
        task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(layer, transposed) for layer in network.modules()),
    )


def add_lora(network: Network, rank: int, part: nn.Module | None = None) -> None:
    """Freeze the network, and add adapters, which start at 0, to its linear layers or to those of one `part`.

    The output layer gets none. Nor do the experts and the router of a mixture of experts, if they are plain tensors.
    """
    kinds = nn.Linear | require("transformers.pytorch_utils").Conv1D
    linear = {layer for layer in (part or network).modules() if isinstance(layer, kinds)}
    linear.discard(network.get_output_embeddings())

    # The kernels of state-space layers read these weights directly, so their adapters would have no effect.
    for layer in network.modules():
        if hasattr(layer, "conv1d"):
            linear -= {getattr(layer, name, None) for name in ("dt_proj", "out_proj")}

    names = [name for name, layer in network.named_modules() if layer in linear]
    require("peft").inject_adapter_in_model(_config(network, names, rank), network, _ADAPTER)


def _adapted_layers(network: Network) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}


def merge_lora(network: Network) -> None:
    """Add the adapters to the weights, and remove them. In bfloat16, rounding would lose most of a small update."""
    for name, layer in reversed(_adapted_layers(network).items()):
        layer.merge()
        network.set_submodule(name, layer.base_layer)


def _saved_factors(adapter: str, network: Network) -> Factors | None:
    """Those of a saved adapter, if they are all there is to it. DoRA has more, for example."""
    peft = require("peft")
    config = peft.PeftConfig.from_pretrained(adapter)
    if not isinstance(config, peft.LoraConfig):
        return None
    defaults = peft.LoraConfig()
    if dataclasses.replace(config, **{name: getattr(defaults, name) for name in _PLAIN_FIELDS}) != defaults:
        return None

    weights = peft.load_peft_weights(adapter, "cpu")
    scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
    factors = {}
    for name, _ in network.named_modules():
        if f"{_PREFIX}{name}.lora_A.weight" in weights:
            a = weights.pop(f"{_PREFIX}{name}.lora_A.weight")
            b = weights.pop(f"{_PREFIX}{name}.lora_B.weight")
            factors[name] = (scale * a.float(), b.float())
    return None if weights else factors


def _stack(first: Factors, second: Factors) -> Factors:
    """One adapter that does what both do. Its rank is the sum of theirs, and zeros stand in where one has no layer."""
    stacked = {}
    for name, (a, b) in (first | second).items():
        parts = []
        for factors in (first, second):
            rank = _rank(factors)
            zeros = (a.new_zeros(rank, a.shape[1]), b.new_zeros(len(b), rank))
            parts.append(factors.get(name, zeros))
        stacked[name] = (torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts], 1))
    return stacked


def _rank(factors: Factors) -> int:
    a, _ = next(iter(factors.values()))
    return len(a)


def save_lora(network: Network, base: str, folder: Path) -> bool:
    """Save the adapters of a network on the host, in peft's format. `base` is the model that they were added to.

    If that is itself an adapter, one adapter that does what both do is saved, for the model beneath them.
    Returns False, and saves nothing, if they cannot be joined.
    """
    factors = {}
    for name, layer in _adapted_layers(network).items():
        factors[name] = (layer.lora_A[_ADAPTER].weight.detach(), layer.lora_B[_ADAPTER].weight.detach())
    while beneath := adapted_model(base):
        earlier = _saved_factors(base, network)
        if not earlier:
            return False
        factors = _stack(earlier, factors)
        base = beneath

    config = _config(network, list(factors), _rank(factors))
    config.base_model_name_or_path = os.path.abspath(base) if os.path.isdir(base) else base
    config.save_pretrained(str(folder))
    weights = {}
    for name, (a, b) in factors.items():
        weights[f"{_PREFIX}{name}.lora_A.weight"] = a
        weights[f"{_PREFIX}{name}.lora_B.weight"] = b
    require("safetensors.torch").save_file(weights, folder / "adapter_model.safetensors")
    return True
