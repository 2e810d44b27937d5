"""For copies of the released discriminator_rl.py, which count on the settings of --init being written into `args`."""

from pathlib import Path
from typing import Any

import torch

from common.checkpoint import Checkpoint
from common.cli import inherit
from common.questions import build, data
from common.questions import predict as predicting


def _take_reading_settings(args: object, init: Checkpoint) -> None:
    vars(args).update(inherit(args, init.model["reading"]))


def choose_sizes(args: build.SizeFlags, init: Checkpoint | None) -> dict[str, Any]:
    if init:
        vars(args).update(build.checkpoint_settings(args, init))
    return build.describe_networks(args)


def saved_lexicon(args: data.ModelFlags, init: Checkpoint) -> data.Lexicon:
    _take_reading_settings(args, init)
    lexicon = data.stored_lexicon(init)
    lexicon.subwords = data.generator_subwords(args, init)
    return lexicon


def load_questions(args: data.DataFlags, init: Checkpoint | None, device: torch.device) -> data.QuestionData:
    if init:
        _take_reading_settings(args, init)
    return data.load_questions(args, init, device)


def predict(args: predicting.PredictFlags, init: Checkpoint, device: torch.device, folder: Path) -> None:
    _take_reading_settings(args, init)
    predicting.predict(args, init, device, folder)
