"""From CoDraw games to what the Drawers and the Teller learn from."""

import hashlib
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.codraw.files import games_in, read_games
from common.codraw.scenes import PIECES, PRESENT, parse_scene
from common.codraw.toy import toy_games
from common.data.placement import keep, send, take
from common.data.splits import Example, by_split_field, complete_splits
from common.data.text import Vocabulary
from common.errors import InputError
from common.padding import FIRST_WORD, PAD, UNKNOWN, known, trim

BREAK = FIRST_WORD  # ends a message: every Teller's first word is a line break. END ends the dialogue
IGNORED = -100
_EMPTY, _HOST = parse_scene(""), torch.device("cpu")


def stack_scenes(scenes: list[np.ndarray], device: torch.device) -> Tensor:
    return send(torch.from_numpy(np.stack(scenes)), device)


def script(game: Example) -> list[str]:
    """All that the human Teller said, also after its peek at the canvas."""
    return [r["message"] for r in game["rounds"] if r["message"]]


def last_canvas(game: Example) -> np.ndarray:
    return game["rounds"][-1]["after"] if game["rounds"] else _EMPTY


def _monologue(game: Example) -> tuple[list[list[str]], list[np.ndarray]]:
    """The words of each message before the peek; and the canvas before each of them, and at the end."""
    rounds = list(takewhile(lambda r: not r["peeked"], game["rounds"]))
    canvases = [_EMPTY, *(r["after"] for r in rounds)]
    spoken = [n for n, r in enumerate(rounds) if r["message"]]
    return [rounds[n]["message"].split() for n in spoken], [canvases[n] for n in [*spoken, -1]]


def drawer_words(games: list[Example]) -> list[str]:
    return Vocabulary.count((message.split() for game in games for message in script(game)), 1).words


def teller_words(games: list[Example], min_count: int) -> list[str]:
    words = Vocabulary.count((words for game in games for words in _monologue(game)[0]), min_count).words
    if not words:
        raise InputError(f"--min-count {min_count}: the Teller's half says no word so often before a peek. Lower it")
    return ["\n", *words]


def read_messages(messages: list[str], ids: dict[str, int]) -> Tensor:
    """Padded ids [N, S], as a Drawer reads them: the words that it does not know are deleted."""
    rows = [[ids[word] for word in message.split() if word in ids] for message in messages]
    longest = max([1, *map(len, rows)])
    return torch.from_numpy(
        np.array([row + [PAD] * (longest - len(row)) for row in rows], np.int32).reshape(-1, longest)
    )


class Rounds:
    """A Drawer's examples: every round with a message."""

    def __init__(self, games: list[Example], ids: dict[str, int], device: torch.device) -> None:
        rounds = [r for game in games for r in game["rounds"] if r["message"]]
        tables = [read_messages([r["message"] for r in rounds], ids)]
        tables += [stack_scenes([r[key] for r in rounds], _HOST) for key in ("before", "after")]
        self._tables, self._device = [keep(table, device) for table in tables], device

    def __len__(self) -> int:
        return len(self._tables[0])

    def batch(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The messages [B, S], the canvases before them, and scenes of only the pieces that they added."""
        words, before, after = (take(table, index, self._device) for table in self._tables)
        return words.long(), before.float(), (after * (1 - before[..., PRESENT, None])).float()


@dataclass
class Monologue:
    scenes: Tensor  # [B, 58, 6]
    tokens: Tensor  # [B, 1, T]
    rarity: Tensor  # [B, 1, T]: 1 / (1 + how often the word occurs in training), and 0 for what is no word
    undrawn: Tensor  # [B, messages + 1, 58]: before each message, 1 or 0 for the target's pieces, and else IGNORED


class Monologues:
    """The Teller's examples: the games up to the peek, without their empty messages."""

    def __init__(self, games: list[Example], words: list[str], args: Any, device: torch.device) -> None:
        told = [(game["target"], *parts) for game in games if (parts := _monologue(game))[0]]
        if not told:
            raise InputError("--data: in the Teller's half, no game has a message before its peek")
        lines = [[w for m in messages for w in [*m[: args.message_length - 1], "\n"]] for _, messages, _ in told]
        vocabulary = Vocabulary(words)
        ids = vocabulary.encode([[line[: args.max_length]] for line in lines])[..., : args.max_length]
        tokens = known(ids, len(vocabulary))
        self._rarity = 1 / (1 + tokens.flatten().bincount(minlength=len(vocabulary)).to(device))
        self._rarity[: BREAK + 1] = 0
        undrawn = np.full((len(told), max(len(canvases) for *_, canvases in told), PIECES), IGNORED, np.int8)
        for labels, (target, _, canvases) in zip(undrawn, told, strict=True):
            labels[: len(canvases)] = np.where(target[:, PRESENT], 1 - np.stack(canvases)[..., PRESENT], IGNORED)
        tables = tokens, stack_scenes([target for target, _, _ in told], _HOST), torch.from_numpy(undrawn)
        self._tables = [keep(table, device) for table in tables]
        print(
            f"Teller: {len(told):,} games ({len(games) - len(told):,} more have no message before the peek), "
            f"{len(words) - 1:,} words, {(tokens == UNKNOWN).sum() / (tokens != PAD).sum():.1%} unknown. "
            f"Cut: {sum(len(m) >= args.message_length for _, messages, _ in told for m in messages):,} messages "
            f"by --message-length, {sum(len(line) >= args.max_length for line in lines):,} games by --max-length"
        )

    def __len__(self) -> int:
        return len(self._tables[0])

    def batch(self, index: Tensor) -> Monologue:
        tokens, scenes, undrawn = (take(table, index, self._rarity.device) for table in self._tables)
        tokens = trim(tokens.long())
        return Monologue(scenes.float(), tokens, self._rarity[tokens], undrawn[:, : tokens.shape[2]].long())


@dataclass
class Games:
    halves: dict[str, list[Example]]  # "a" and "b": no agent learns from both
    held_out: dict[str, list[Example]]
    fingerprint: str


def load_games(data: str | None, eval_limit: int | None) -> Games:
    if data is None:
        print("No --data: training on a generated toy task")
    path = Path(data or "toy")
    games = read_games(path) if data else games_in(toy_games(), path)
    splits, digest = complete_splits(by_split_field(games, path)), hashlib.sha256()
    for game in games:
        digest.update(repr((game["id"], [(r["message"], r["peeked"]) for r in game["rounds"]])).encode())
        digest.update(np.stack([game["target"], *(r[k] for r in game["rounds"] for k in ("before", "after"))]).data)
    train = splits.pop("train")
    halves = {"a": train[: len(train) // 2], "b": train[len(train) // 2 :]}
    for name, half in halves.items():
        if not any(map(script, half)):
            raise InputError(f"--data {path}: half {name} of the training games has no message. Add games")
    seen = {game["target"].tobytes() for game in train}
    repeated = sum(game["target"].tobytes() in seen for split in splits.values() for game in split)
    counts = ", ".join(f"{name} {len(part):,}" for name, part in (halves | splits).items())
    print(f"Games: {counts}. {repeated:,} held-out scenes are also training scenes")
    return Games(halves, {name: split[:eval_limit] for name, split in splits.items()}, digest.hexdigest())
