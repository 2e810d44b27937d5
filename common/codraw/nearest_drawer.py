"""CoDraw's nearest-neighbour Drawer. It has no network, so it shares no quirk with the Drawer that gave the reward."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from common.codraw.scenes import PIECES, PRESENT
from common.data.splits import Example
from common.errors import InputError, require

_MESSAGES_AT_ONCE = 1024


class NearestDrawer:
    """For each message it finds the stored one at the least edit distance, and places the piece that that one added.

    It stores the rounds in which a person added one piece and changed nothing else. Of equal messages the later stays.
    """

    def __init__(self, games: list[Example]) -> None:
        self._rapidfuzz = require("rapidfuzz", "codraw")
        self._stored: dict[str, tuple[int, np.ndarray]] = {}  # a message -> a piece, and its six fields
        for game in games:
            for turn in game["rounds"]:
                (changed,) = (turn["before"] != turn["after"]).any(1).nonzero()
                if turn["message"] and len(changed) == 1 and not turn["before"][changed[0], PRESENT]:
                    self._stored[turn["message"]] = (int(changed[0]), turn["after"][changed[0]])
        if not self._stored:
            raise InputError("--nearest-drawer: no round of the judge's half adds just one piece. Leave the flag out")
        self._nearest: dict[str, str] = {}  # for every message that it has met

    def _look_up(self, messages: list[str]) -> None:
        """Of equally near messages, the first that was stored wins."""
        stored = list(self._stored)
        levenshtein = self._rapidfuzz.distance.Levenshtein.distance
        for start in range(0, len(messages), _MESSAGES_AT_ONCE):
            chunk = messages[start : start + _MESSAGES_AT_ONCE]
            distances = self._rapidfuzz.process.cdist(chunk, stored, scorer=levenshtein)
            for message, number in zip(chunk, distances.argmin(1), strict=True):
                self._nearest[message] = stored[number]

    def draw(self, dialogues: list[list[str]]) -> Tensor:
        """The final canvases [N, 58, 6], on the host. A piece that is named again is replaced."""
        self._look_up(list(set(chain(*dialogues)) - self._nearest.keys()))
        canvases = np.zeros((len(dialogues), PIECES, 6), np.float32)
        for canvas, messages in zip(canvases, dialogues, strict=True):
            for message in filter(None, messages):
                piece, fields = self._stored[self._nearest[message]]
                canvas[piece] = fields
        return torch.from_numpy(canvases)
