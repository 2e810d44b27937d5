"""From flags, or from a checkpoint, to the agents of a CoDraw run."""

from typing import Any

import torch

from common.checkpoint import Checkpoint
from common.cli import inherit
from common.codraw.data import Games, drawer_words, teller_words
from common.codraw.drawer import Drawer
from common.codraw.teller import Teller
from common.errors import InputError
from common.models.speedups import speed_up

_TELLER = ("width", "embed_width", "tag_width", "columns", "rows", "checklist")
_DRAWER = ("drawer_width", "drawer_attention")


def describe(args: Any, games: Games | None, init: Checkpoint | None) -> dict[str, Any]:
    """The agents' vocabularies and sizes. The sizes of a checkpoint are also put into `args`."""
    if init and "generator" in init.states:
        vars(args).update(inherit(args, init.model["architecture"]))
        return init.model
    if not games:
        raise InputError(f"--init {args.init}: it holds no Teller. Name a run's best.pt")
    words = {f"drawer_{half}": drawer_words(part) for half, part in games.halves.items()}
    if init:
        words = init.model["words"]
        vars(args).update(inherit(args, {name: init.model["architecture"][name] for name in _DRAWER}))
    words = words | {"teller": teller_words(games.halves[args.half], args.min_count)}
    sizes = {name: getattr(args, name) for name in ("half", "min_count", *_TELLER, *_DRAWER)}
    return {"task": "codraw", "words": words, "architecture": sizes}


def build_agents(
    args: Any, description: dict[str, Any], init: Checkpoint | None, device: torch.device
) -> tuple[Teller, Teller, dict[str, Drawer]]:
    """The Teller, a second one to hold its supervised weights, and the Drawers `drawer_a` and `drawer_b`."""
    words, sizes = description["words"], {name: getattr(args, name) for name in _TELLER}
    teller, supervised = (Teller(words["teller"], args.dropout, args.message_length, **sizes) for _ in range(2))
    drawers = {
        name: Drawer(words[name], args.drawer_width, args.drawer_attention, args.drawer_dropout)
        for name in ("drawer_a", "drawer_b")
    }
    for name, network in {"generator": teller, "supervised": supervised, **drawers}.items():
        if init and name in init.states:
            init.restore(**{name: network})
        network.to(device).eval()
    speed_up(args, teller, supervised)
    return teller, supervised, drawers
