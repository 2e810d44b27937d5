"""From CoDraw games to what the Drawers and the Teller learn from."""

import hashlib
import unicodedata
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.codraw.files import games_in, read_games
from common.codraw.scenes import PRESENT, count_pieces, parse_scene
from common.codraw.toy import toy_games
from common.data.holdout import hold_out
from common.data.placement import keep, send, take
from common.data.splits import Example, by_split_field
from common.data.text import Vocabulary, choose_splitting, space_characters
from common.errors import InputError, warn_if_cut
from common.padding import END, FIRST_WORD, UNKNOWN, pad_rows

BREAK = FIRST_WORD  # ends a message: every Teller's first word is a line break. END ends the dialogue
IGNORED = -100  # the label that `cross_entropy` leaves out
_EMPTY = parse_scene("")
_HOST = torch.device("cpu")
_FIRST_SPLITTING = {"rules": 1, "characters": True}  # of the checkpoints that store none


def stack_scenes(scenes: list[np.ndarray], device: torch.device) -> Tensor:
    return send(torch.from_numpy(np.stack(scenes)), device)


def target_scenes(games: list[Example]) -> Tensor:
    """The scenes that the games' Tellers saw [N, 58, 6], on the host."""
    return stack_scenes([game["target"] for game in games], _HOST).float()


@dataclass
class Targets:
    """A batch of scenes for the Teller to describe."""

    scenes: Tensor  # [B, 58, 6]
    most_pieces: int  # in any of them

    def __getitem__(self, rows: slice) -> "Targets":
        return Targets(self.scenes[rows], self.most_pieces)


def send_targets(scenes: Tensor, device: torch.device) -> Targets:
    """Their pieces are counted while they are still on the host."""
    return Targets(send(scenes, device), count_pieces(scenes))


def script(game: Example) -> list[str]:
    """All that the human Teller said, also after its peek at the canvas."""
    return [turn["message"] for turn in game["rounds"] if turn["message"]]


def last_canvas(game: Example) -> np.ndarray:
    if not game["rounds"]:
        return _EMPTY
    return game["rounds"][-1]["after"]


class _Unaided(NamedTuple):
    """A game up to the peek, while the human Teller had not seen the canvas. Our Teller never sees it."""

    target: np.ndarray
    messages: list[list[str]]  # the words of each message that has any
    canvases: list[np.ndarray]  # before each of those messages, and at the end


def _before_the_peek(game: Example) -> _Unaided:
    messages = []
    canvases = []
    canvas = _EMPTY
    for turn in game["rounds"]:
        if turn["peeked"]:
            break
        if turn["message"]:
            messages.append(turn["message"].split())
            canvases.append(canvas)
        canvas = turn["after"]
    return _Unaided(game["target"], messages, [*canvases, canvas])


def canvas_before_the_peek(game: Example) -> np.ndarray:
    return _before_the_peek(game).canvases[-1]


def message_count(games: list[Example]) -> int:
    return sum(len(script(game)) for game in games)


def drawer_words(games: list[Example]) -> list[str]:
    messages = (message.split() for game in games for message in script(game))
    return Vocabulary.count(messages, 1).words


def teller_words(games: list[Example], min_count: int) -> list[str]:
    messages = (words for game in games for words in _before_the_peek(game).messages)
    words = Vocabulary.count(messages, min_count).words
    if not words:
        raise InputError(f"--min-count {min_count}: the Teller's half says no word so often before a peek. Lower it")
    return ["\n", *words]


def _known_ids(message: str, ids: dict[str, int]) -> list[int]:
    return [ids[word] for word in message.split() if word in ids]


def read_messages(messages: list[str], ids: dict[str, int]) -> Tensor:
    """Padded ids [N, S], as a Drawer reads them: the words that it does not know are deleted."""
    return pad_rows(_known_ids(message, ids) for message in messages)


class Rounds:
    """A Drawer's examples: every round with a message."""

    def __init__(self, games: list[Example], ids: dict[str, int], device: torch.device) -> None:
        rounds = [turn for game in games for turn in game["rounds"] if turn["message"]]
        self._device = device
        self._words = [_known_ids(turn["message"], ids) for turn in rounds]
        self._before = keep(stack_scenes([turn["before"] for turn in rounds], _HOST), device)
        self._after = keep(stack_scenes([turn["after"] for turn in rounds], _HOST), device)

    def __len__(self) -> int:
        return len(self._words)

    def batch(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The messages [B, S], the canvases before them, and scenes of only the pieces that they added."""
        words = pad_rows(self._words[n] for n in index.tolist())
        before = take(self._before, index, self._device)
        after = take(self._after, index, self._device)
        added = after * (1 - before[..., PRESENT, None])
        return send(words.long(), self._device), before.float(), added.float()


@dataclass
class Monologue:
    scenes: Tensor  # [B, 58, 6]
    tokens: Tensor  # [B, 1, T]
    rarity: Tensor  # [B, 1, T]: 1 / (1 + how often the word occurs in training), and 0 for what is no word
    undrawn: Tensor  # [B, messages + 1, 58]: before each message, 1 or 0 for the target's pieces, and else IGNORED
    most_pieces: int | None = None  # in any of the scenes

    def __getitem__(self, rows: slice) -> "Monologue":
        return Monologue(self.scenes[rows], self.tokens[rows], self.rarity[rows], self.undrawn[rows], self.most_pieces)


class _LengthFlags(Protocol):
    message_length: int
    max_length: int


def _joined(messages: list[list[str]], message_length: int) -> list[str]:
    """The messages' words in a row. Each message is cut to the limit, and ends with a line break."""
    words = []
    for message in messages:
        words += message[: message_length - 1]
        words.append("\n")
    return words


def _undrawn_labels(game: _Unaided) -> Tensor:
    undrawn = 1 - np.stack(game.canvases)[..., PRESENT]  # [messages + 1, 58]
    labels = np.where(game.target[:, PRESENT], undrawn, IGNORED)
    return torch.from_numpy(labels.astype(np.int8))


class Monologues:
    """The Teller's examples: the games up to the peek, without their empty messages."""

    def __init__(self, games: list[Example], words: list[str], args: _LengthFlags, device: torch.device) -> None:
        told = [game for game in map(_before_the_peek, games) if game.messages]
        if not told:
            raise InputError("--data: in the Teller's half, no game has a message before its peek")
        self._device = device
        self._scenes = stack_scenes([game.target for game in told], _HOST)
        self._undrawn = [_undrawn_labels(game) for game in told]

        # A game's messages become one sequence of ids.
        ids = {word: i for i, word in enumerate(words, FIRST_WORD)}
        lines = [_joined(game.messages, args.message_length) for game in told]
        self._tokens = []
        for line in lines:
            tokens = [ids.get(word, UNKNOWN) for word in line] + [END]
            self._tokens.append(tokens[: args.max_length])

        counts = torch.tensor(list(chain(*self._tokens))).bincount(minlength=FIRST_WORD + len(words))
        self._rarity = 1 / (1 + counts)
        self._rarity[: BREAK + 1] = 0

        cut_messages = sum(len(message) >= args.message_length for game in told for message in game.messages)
        cut_games = sum(len(line) >= args.max_length for line in lines)
        print(
            f"Teller: {len(told):,} games ({len(games) - len(told):,} more have no message before the peek), "
            f"{len(words) - 1:,} words, {counts[UNKNOWN] / counts.sum():.1%} unknown. "
            f"Cut: {cut_messages:,} messages by --message-length, {cut_games:,} games by --max-length"
        )
        warn_if_cut("train messages", cut_messages, sum(len(game.messages) for game in told), args.message_length)
        warn_if_cut("train games", cut_games, len(told), args.max_length)

    def __len__(self) -> int:
        return len(self._tokens)

    def batch(self, index: Tensor) -> Monologue:
        """It is put together and padded on the host, where its lengths are known."""
        rows = index.tolist()
        scenes = self._scenes[index].float()
        tokens = pad_rows(self._tokens[n] for n in rows).long()[:, None]
        undrawn = pad_sequence([self._undrawn[n] for n in rows], batch_first=True, padding_value=IGNORED)
        undrawn = undrawn[:, : tokens.shape[2]].long()  # --max-length may have cut messages off
        return Monologue(
            scenes=send(scenes, self._device),
            tokens=send(tokens, self._device),
            rarity=send(self._rarity[tokens], self._device),
            undrawn=send(undrawn, self._device),
            most_pieces=count_pieces(scenes),
        )


@dataclass
class Games:
    halves: dict[str, list[Example]]  # "a" and "b": no agent learns from both
    held_out: dict[str, list[Example]]
    fingerprint: str
    record: dict[str, Any]  # what a checkpoint keeps of the splits
    splitting: dict[str, Any] = field(default_factory=_FIRST_SPLITTING.copy)  # the arguments of `space_characters`


def _fingerprint(games: list[Example]) -> str:
    digest = hashlib.sha256()
    for game in games:
        said = [(turn["message"], turn["peeked"]) for turn in game["rounds"]]
        digest.update(repr((game["id"], said)).encode())
        scenes = [game["target"]]
        for turn in game["rounds"]:
            scenes += [turn["before"], turn["after"]]
        digest.update(np.stack(scenes).data)
    return digest.hexdigest()


def _split_into_words(games: list[Example], train: list[Example], description: dict[str, Any] | None) -> dict[str, Any]:
    """Put spaces between the words of every message, all by one rule, which is returned."""
    if description is None:
        splitting = choose_splitting(turn["text"] for game in train for turn in game["rounds"] if turn["message"])
    else:
        splitting = description.get("splitting", _FIRST_SPLITTING)
    for game in games:
        for turn in game["rounds"]:
            text = unicodedata.normalize("NFC", turn["text"])
            turn["message"] = " ".join(space_characters(text, **splitting).split())

    if splitting["characters"]:
        print("Messages are split at spaces, with a token for each character of a script without spaces")
    else:
        print("Messages are split at spaces")
    return splitting


def load_games(
    data: str | None,
    eval_limit: int | None,
    fields: tuple[str, ...] = (),
    init: dict[str, Any] | None = None,
    resumed: dict[str, Any] | None = None,
) -> Games:
    """`init` and `resumed` describe the agents of --init and of a stopped run, whose way of splitting words is kept."""
    if data is None:
        print("No --data: training on a generated toy task")
        path = Path("toy")
        games = games_in(toy_games(), path)
    else:
        path = Path(data)
        games = read_games(path, fields)
    fingerprint = _fingerprint(games)

    held_out, record = hold_out(by_split_field(games, path), lambda game: game["target"].tobytes().hex(), init, resumed)
    train = held_out.pop("train")
    middle = len(train) // 2
    halves = {"a": train[:middle], "b": train[middle:]}
    for name, half in halves.items():
        if not any(script(game) for game in half):
            raise InputError(f"--data {path}: half {name} of the training games has no message. Add games")

    counts = ", ".join(f"{name} {len(part):,}" for name, part in (halves | held_out).items())
    print(f"Games: {counts}")

    splitting = _split_into_words(games, train, init or resumed)
    evaluated = {name: split[:eval_limit] for name, split in held_out.items()}
    return Games(halves, evaluated, fingerprint, record, splitting)
