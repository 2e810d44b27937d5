"""Describing new scenes with a trained Teller: `--predict`, and `common.load`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint import Checkpoint
from common.codraw.build import build_teller
from common.codraw.data import send_targets, target_scenes
from common.codraw.drawer import Drawer
from common.codraw.evaluation import GAMES_AT_ONCE, PlayFlags, evaluate, games_page, tell
from common.codraw.files import scene_of
from common.codraw.page import ClipArt
from common.codraw.teller import Teller
from common.data.splits import Example
from common.errors import InputError
from common.files import write_jsonl, write_text
from common.models.generator import frozen

_LIMITS = {"message_length": 50, "max_messages": 50, "max_length": 200}  # for a checkpoint that stores no settings


def _stored_limits(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.model.get("settings", {})
    return {name: settings[name] for name in _LIMITS if name in settings}


@dataclass
class TrainedTeller:
    teller: Teller
    max_length: int
    max_messages: int
    fields: tuple[str, ...]

    def generate(self, inputs: Sequence[str | dict[str, Any]]) -> list[str]:
        """For each scene string, or record with one in `abs_t`, the greedy monologue with a message on each line."""
        if isinstance(inputs, str | dict):
            raise InputError("generate takes a list of scenes. Put a single one in brackets")
        games = [{"target": scene_of(value, f"inputs[{n}]", self.fields)} for n, value in enumerate(inputs)]

        texts = []
        for start in range(0, len(games), GAMES_AT_ONCE):
            scenes = target_scenes(games[start : start + GAMES_AT_ONCE])
            batch = send_targets(scenes, self.teller.output_scale.device)
            with frozen(self.teller):
                _, dialogues = tell(self.teller, batch, self.max_length, self.max_messages)
            texts += ["\n".join(messages) for messages in dialogues]
        return texts


def load(
    checkpoint: Checkpoint,
    device: torch.device,
    generator_class: type[Teller] = Teller,
    fields: tuple[str, ...] = (),
    **limits: int,
) -> TrainedTeller:
    """The `limits` are `message_length`, `max_messages` and `max_length`. By default they are those of its run."""
    for name, limit in limits.items():
        if name not in _LIMITS:
            raise InputError(f"load: a Teller has no option {name}. Use generator_class, fields, {', '.join(_LIMITS)}")
        least = 2 if name == "message_length" else 1
        if not isinstance(limit, int) or limit < least:
            raise InputError(f"load: {name} must be a whole number, {least} or more, not {limit!r}")
    limits = _LIMITS | _stored_limits(checkpoint) | limits

    checkpoint.require_class(generator_class)
    teller = build_teller(checkpoint.model, 0.0, limits["message_length"], generator_class)
    checkpoint.restore(generator=teller)
    return TrainedTeller(teller.to(device).eval(), limits["max_length"], limits["max_messages"], fields)


def write_predictions(
    teller: Teller,
    supervised: Teller,
    judge: Drawer,
    partner: Drawer,
    scenes: list[Example],
    args: PlayFlags,
    art: ClipArt,
    folder: Path,
) -> None:
    """Describe every scene, and show what the judge draws from that."""
    result = evaluate(teller, supervised, judge, partner, scenes, args)
    write_jsonl(folder / "predictions.jsonl", result.predictions)
    write_text(folder / "games.html", games_page(judge, scenes, art, {"Teller": result}))
    print(f"Described {len(scenes):,} scenes in {folder / 'predictions.jsonl'}. The first are drawn in games.html")
