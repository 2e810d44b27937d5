"""Functions as copies of the released codraw_teller_rl.py call them. Today's script makes these choices itself."""

from pathlib import Path
from typing import Any, Protocol

import torch

from common.checkpoint import Checkpoint
from common.codraw import build, evaluation
from common.codraw import data as today
from common.codraw.data import Games
from common.codraw.drawer import Drawer
from common.codraw.files import read_scenes
from common.codraw.page import ClipArt
from common.codraw.predict import write_predictions
from common.codraw.teller import Teller
from common.data.splits import Example
from common.report import Evaluation


class _Flags(build.ArchitectureFlags, build.AgentFlags, evaluation.PlayFlags, Protocol):
    predict: str | None


def load_games(data: str | None, eval_limit: int | None) -> Games:
    """Messages are split into words as for a checkpoint that stores no rule."""
    return today.load_games(data, eval_limit, description={})


def describe(args: _Flags, games: Games | None, init: Checkpoint | None) -> dict[str, Any]:
    """The agents' vocabularies and sizes. The settings of a checkpoint, `half` among them, are put into `args`."""
    vars(args).update(build.inherited_settings(args, init))
    if games:
        return build.describe(args, games, init)
    assert init, "without games, only a checkpoint can describe the agents"
    build.require_teller(init)
    return init.model


def _judge_and_partner(args: _Flags, drawers: dict[str, Drawer]) -> tuple[Drawer, Drawer]:
    other = "b" if args.half == "a" else "a"
    return drawers[f"drawer_{other}"], drawers[f"drawer_{args.half}"]


def evaluate(
    teller: Teller,
    supervised: Teller,
    drawers: dict[str, Drawer],
    games: list[Example],
    args: _Flags,
    full: bool = True,
) -> Evaluation:
    judge, partner = _judge_and_partner(args, drawers)
    return evaluation.evaluate(teller, supervised, judge, partner, games, args, 1.0 if full else None)


def games_page(
    args: _Flags, drawers: dict[str, Drawer], games: list[Example], art: ClipArt, stages: dict[str, Evaluation]
) -> str:
    judge, _ = _judge_and_partner(args, drawers)
    return evaluation.games_page(judge, games, art, stages)


def predict(args: _Flags, init: Checkpoint, art: ClipArt, device: torch.device, folder: Path) -> None:
    teller, supervised, drawers = build.build_agents(args, describe(args, None, init), init, device)
    judge, partner = _judge_and_partner(args, drawers)
    scenes = read_scenes(Path(str(args.predict)))
    write_predictions(teller, supervised, judge, partner, scenes, args, art, folder)
