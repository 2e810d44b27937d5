"""--optimizer-options: any setting of a torch optimiser, as NAME=VALUE."""

import ast
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn, optim

from common.cli import flag
from common.errors import InputError


class _OptimizerFlags(Protocol):
    optimizer_options: tuple[str, ...]


def optimizer_options(args: _OptimizerFlags) -> dict[str, Any]:
    """The keyword arguments that the flag gives: `betas=0.9,0.999 eps=1e-9` -> a pair and a number."""
    options = {}
    for option in args.optimizer_options:
        name, _, value = option.partition("=")
        if hasattr(args, name):
            raise InputError(f"--optimizer-options {option}: use {flag(name)} for that")
        try:
            options[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError) as error:
            raise InputError(f"--optimizer-options {option}: write NAME=VALUE, such as betas=0.9,0.999") from error
    return options


def check_optimizer(args: _OptimizerFlags, make_optimizer: Callable[[Any], optim.Optimizer]) -> None:
    """Take one step on a tiny network, so that a setting which torch refuses stops the run before any training."""
    if not args.optimizer_options:
        return
    network = nn.Linear(1, 1)
    network(torch.ones(1)).backward()
    try:
        make_optimizer(network).step()
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"--optimizer-options {' '.join(args.optimizer_options)}: {error}") from error
