"""From flags, or from a checkpoint, to the agents of a CoDraw run."""

from typing import Any, Literal, Protocol

import torch

from common.checkpoint import Checkpoint
from common.cli import inherit
from common.codraw.data import Games, drawer_words, teller_words
from common.codraw.drawer import Drawer
from common.codraw.teller import Teller
from common.errors import InputError


class ArchitectureFlags(Protocol):
    half: Literal["a", "b"]
    min_count: int
    width: int
    embed_width: int
    tag_width: int
    columns: int
    rows: int
    checklist: bool
    drawer_width: int
    drawer_attention: bool


class AgentFlags(Protocol):
    message_length: int
    dropout: float
    drawer_dropout: float
    bf16: bool
    compile: bool


def inherited_settings(args: ArchitectureFlags, init: Checkpoint | None) -> dict[str, Any]:
    """The flags that the networks of --init fix. Without a Teller in it, those are only the Drawers' sizes."""
    if init is None:
        return {}
    settings = init.model["architecture"]
    if "generator" not in init.states:
        settings = {name: settings[name] for name in ("drawer_width", "drawer_attention")}
    return inherit(args, settings)


def require_teller(checkpoint: Checkpoint) -> None:
    if "generator" not in checkpoint.states:
        raise InputError(f"{checkpoint.path}: it holds no Teller. Name a run's best.pt")


def describe(args: ArchitectureFlags, games: Games, init: Checkpoint | None) -> dict[str, Any]:
    """The agents' vocabularies and sizes. `args` must already have the `inherited_settings`."""
    if init and "generator" in init.states:
        return {name: entry for name, entry in init.model.items() if name != "splits"} | games.record

    if init:
        words = dict(init.model["words"])
    else:
        words = {f"drawer_{name}": drawer_words(half) for name, half in games.halves.items()}
    words["teller"] = teller_words(games.halves[args.half], args.min_count)

    architecture = {
        "half": args.half,
        "min_count": args.min_count,
        "width": args.width,
        "embed_width": args.embed_width,
        "tag_width": args.tag_width,
        "columns": args.columns,
        "rows": args.rows,
        "checklist": args.checklist,
        "drawer_width": args.drawer_width,
        "drawer_attention": args.drawer_attention,
    }
    return {"task": "codraw", "words": words, "architecture": architecture, "splitting": games.splitting} | games.record


def class_of(teller: Teller) -> dict[str, str]:
    """What a checkpoint records of a Teller whose class is the user's own: its name, and no code."""
    if type(teller) is Teller:
        return {}
    return {"generator_class": type(teller).__name__}


def build_teller(
    description: dict[str, Any], dropout: float, message_length: int, generator_class: type[Teller]
) -> Teller:
    sizes = description["architecture"]
    return generator_class(
        words=description["words"]["teller"],
        dropout=dropout,
        message_length=message_length,
        width=sizes["width"],
        embed_width=sizes["embed_width"],
        tag_width=sizes["tag_width"],
        columns=sizes["columns"],
        rows=sizes["rows"],
        checklist=sizes["checklist"],
    )


def build_agents(
    args: AgentFlags,
    description: dict[str, Any],
    init: Checkpoint | None,
    device: torch.device,
    generator_class: type[Teller] = Teller,
) -> tuple[Teller, Teller, dict[str, Drawer]]:
    """The Teller, a second one to hold its supervised weights, and the Drawers `drawer_a` and `drawer_b`."""
    if init and "generator" in init.states:
        init.require_class(generator_class)
    teller = build_teller(description, args.dropout, args.message_length, generator_class)
    supervised = build_teller(description, args.dropout, args.message_length, generator_class)
    sizes = description["architecture"]
    drawers = {}
    for name in ("drawer_a", "drawer_b"):
        words = description["words"][name]
        drawers[name] = Drawer(words, sizes["drawer_width"], sizes["drawer_attention"], args.drawer_dropout)

    networks = {"generator": teller, "supervised": supervised, **drawers}
    for name, network in networks.items():
        if init and name in init.states:
            init.restore(**{name: network})
        network.to(device).eval()
    teller.set_speed(args.bf16, args.compile)
    return teller, supervised, drawers
