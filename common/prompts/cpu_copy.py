"""A copy of the model that samples faster on a CPU, in float32. It lasts for one batch, and shares all other weights.

For a few rows, most of a CPU's matrix product goes into rearranging the weights. oneDNN can do that once beforehand.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from common.hub import Network

_USUAL_ROWS = 16  # a hint for oneDNN's choice of a layout


class _Rearranged(nn.Module):
    """A linear layer with its LoRA adapters merged in."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight = layer.weight
        for adapter in getattr(layer, "lora_A", ()):
            weight = weight + layer.get_delta_weight(adapter)
        self.rearranged = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.rearranged, self.bias, "none", [], "")


def cpu_copy(model: Network) -> Network:
    """Only the language model's layers are replaced, and not those of a vision tower."""
    replaced: dict[int, object] = {id(weight): weight for weight in model.parameters()}
    pending = [model.get_decoder(), model.get_output_embeddings()]
    while pending:
        layer = pending.pop()
        if type(getattr(layer, "base_layer", layer)) is not nn.Linear:
            pending += layer.children()
        elif not getattr(layer, "lora_variant", None):  # DoRA, say, is more than a sum of weights
            replaced[id(layer)] = _Rearranged(layer)
    return copy.deepcopy(model, replaced)
