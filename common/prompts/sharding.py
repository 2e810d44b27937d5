"""--shard: full tuning with torch's FSDP2, in which each process holds a part of the weights, gradients and moments.

Each process also keeps the whole model, without gradients. That one samples, is evaluated and is saved. So the
processes need not decode in step, and checkpoints are like any other.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from common import ranks
from common.errors import InputError
from common.hub import Network


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor, gathered from all processes. Any other is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _part_of(tensor: Tensor, like: Any) -> Tensor:
    """This process's part of a tensor that all processes have."""
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def shard(model: Network, bf16: bool) -> Network:
    """The sharded copy, which is the one to train. Whatever is loaded into `model` from now on reaches it too."""
    if ranks.count() == 1 or hasattr(model, "peft_config"):
        raise InputError("--shard is for full tuning on several processes. It needs torchrun and --lora-rank 0")
    aliases = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in model.parameters()}
    learner = copy.deepcopy(model, aliases)  # so the weights are never held twice
    mesh = init_device_mesh(model.device.type, (ranks.count(),))
    # Autocast alone would keep every layer's cast weights until the backward pass.
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32)
    for layer in reversed(list(learner.modules())):
        if type(layer).__name__ in (model._no_split_modules or ()):
            fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(learner, mesh=mesh, mp_policy=precision)

    @torch.no_grad()
    def scatter(*_: object) -> None:
        for weight, part in zip(model.parameters(), learner.parameters(), strict=True):
            part.copy_(_part_of(weight, part))

    model.register_load_state_dict_post_hook(scatter)
    return learner


def connect(optimizer: optim.Optimizer, model: Network) -> None:
    """For the sharded copy's optimiser: each step also updates `model`, and its state is saved and loaded whole."""
    parts = optimizer.param_groups[0]["params"]

    @torch.no_grad()
    def gather_weights(*_: object) -> None:
        for weight, part in zip(model.parameters(), parts, strict=True):
            weight.copy_(whole(part))

    def gather_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        states = {}
        for n, state in saved["state"].items():
            tensors = {name: whole(tensor) for name, tensor in state.items()}
            if not ranks.rank():  # only the first process writes checkpoints
                states[n] = {name: tensor.cpu() for name, tensor in tensors.items()}
        return saved | {"state": states}

    def scatter_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        states = {}
        for n, state in saved["state"].items():
            states[n] = {name: _part_of(x, parts[n]) if x.ndim else x for name, x in state.items()}
        return saved | {"state": states}

    optimizer.register_step_post_hook(gather_weights)
    optimizer.register_state_dict_post_hook(gather_state)
    optimizer.register_load_state_dict_pre_hook(scatter_state)
