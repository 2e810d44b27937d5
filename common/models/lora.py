"""LoRA (Hu et al., 2021) through peft: a network's weights stay frozen, and each linear layer gets a small adapter."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import require
from common.models.generator import Tensors

_ADAPTER = "default"  # peft's name for a network's only adapter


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

    if any(isinstance(layer, peft.tuners.lora.ParamWrapper) for layer in network.modules()):
        raise ValueError("LoRA would adapt its experts, which seqrl cannot export. Set --lora-rank 0")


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
