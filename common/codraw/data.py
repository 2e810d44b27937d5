"""CoDraw's games as training data for the Drawers and the Teller. files.py says which fields a game has."""

import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.checkpoint import Checkpoint
from common.codraw.files import GameReader
from common.codraw.scenes import PIECES, PRESENT, describe_scene, parse_scene
from common.codraw.tokenizer import BREAK, Decoding, Tokenizer
from common.codraw.toy import toy_games
from common.data import batches
from common.data.batches import Example, gc_paused
from common.data.preview import print_first_input
from common.data.splits import hold_out
from common.data.text import choose_splitting, default_min_count, frequent_words, space_characters
from common.errors import InputError, report_cut
from common.padding import pad_groups, send
from common.progress import progress

IGNORED = -100  # the label that `cross_entropy` leaves out
_EMPTY = parse_scene("")


def stack(scenes: Iterable[np.ndarray]) -> Tensor:
    """[N, 58, 6]"""
    return torch.from_numpy(np.array(list(scenes), np.float32)).view(-1, PIECES, 6)


def human_messages(game: Example) -> list[str]:
    return [turn["message"] for turn in game["rounds"] if turn["message"]]


def before_the_peek(game: Example) -> Example:
    """The game up to where the human Teller "peeked" at the canvas. Our Teller never sees the canvas."""
    rounds = takewhile(lambda turn: not turn["peeked"], game["rounds"])
    return game | {"rounds": list(rounds)}


def human_canvases(game: Example) -> list[np.ndarray]:
    """The human Drawer's canvas before each message, and at the end."""
    seen = []
    canvas = _EMPTY
    for turn in game["rounds"]:
        if turn["message"]:
            seen.append(canvas)
        canvas = turn["after"]
    return [*seen, canvas]


@dataclass
class RoundBatch:
    messages: list[str]
    canvases: Tensor  # [B, 58, 6]: before each message
    added: Tensor  # [B, 58, 6]: scenes of only the pieces that the human Drawer then added


class Rounds(batches.Split):
    """A Drawer's examples: every round with a message."""

    def __init__(self, games: list[Example], device: torch.device) -> None:
        self.examples = [turn for game in games for turn in game["rounds"] if turn["message"]]
        self.device = device

    def batch(self, index: list[int]) -> RoundBatch:
        rounds = [self.examples[i] for i in index]
        before = send(stack(turn["before"] for turn in rounds), self.device)
        after = send(stack(turn["after"] for turn in rounds), self.device)
        added = after * (1 - before[..., PRESENT, None])
        return RoundBatch([turn["message"] for turn in rounds], before, added)


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are the scenes [B, 58, 6], and its `targets` the human monologues [B, 1, T]."""

    max_pieces: int  # the number of pieces in the fullest scene
    word_dropout: Tensor  # [B, 1, T]: 1 / (1 + how often the word occurs in the split), and 0 for special tokens
    undrawn: Tensor  # [B, M + 1, 58]: before each message, 1 if a piece is undrawn, 0 if drawn, IGNORED if not in scene
    tokenizer: Tokenizer

    def texts(self, tokens: Tensor) -> list[str]:
        _, _, dialogues = self.tokenizer.split_messages(tokens)
        return list(map("\n".join, dialogues))

    def input_text(self, example: Example) -> str:
        return "\n".join(describe_scene(example["target"]))


class Games(batches.Split):
    """The Teller's examples. A game's reference is the monologue of its human messages before the peek."""

    def __init__(self, games: list[Example], tokenizer: Tokenizer, device: torch.device) -> None:
        self.examples = games
        self.tokenizer = tokenizer
        self.device = device
        self.scenes = stack(game["target"] for game in games)  # [N, 58, 6]
        self.lengths = []  # of the monologues, before `max_length` cuts them
        self.refs = []
        self._undrawn = []
        for game in map(before_the_peek, progress(games, "Preparing the games")):
            tokens = tokenizer.encode(human_messages(game))
            self.lengths.append(len(tokens))
            self.refs.append([tokens[: tokenizer.limits.max_length]])

            drawn = np.stack(human_canvases(game))[..., PRESENT]  # [M + 1, 58]
            labels = np.where(game["target"][:, PRESENT], 1 - drawn, IGNORED)
            self._undrawn.append(torch.from_numpy(labels))

        every_token = [token for [tokens] in self.refs for token in tokens]
        counts = torch.tensor(every_token, dtype=torch.long).bincount()
        self._word_dropout = 1 / (1 + counts)
        self._word_dropout[: BREAK + 1] = 0

    def batch(self, index: list[int]) -> Batch:
        scenes = self.scenes[index]
        piece_counts = scenes[..., PRESENT].sum(1)
        tokens = pad_groups([self.refs[i] for i in index])
        labels = [self._undrawn[i] for i in index]
        undrawn = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        undrawn = undrawn[:, : tokens.shape[2]]  # `max_length` may have cut messages off
        return Batch(
            examples=[self.examples[i] for i in index],
            inputs=send(scenes, self.device),
            targets=send(tokens, self.device),
            max_pieces=max(1, int(piece_counts.max())),
            word_dropout=send(self._word_dropout[tokens], self.device),
            undrawn=send(undrawn.long(), self.device),
            tokenizer=self.tokenizer,
        )


@dataclass
class CoDrawData:
    train: Games  # the Teller's half of the training games
    with_messages: Games  # those of them that have a message before the peek, which the Teller can imitate
    valid: Games
    test: Games
    rounds: dict[str, Rounds]  # the training data of "drawer_a" and "drawer_b", one half each
    other_half: list[Example]  # the training games that the Teller never sees
    words: dict[str, list[str]]  # the vocabularies of "teller", "drawer_a" and "drawer_b"
    min_count: int  # how often a word must occur in training to be in a new Teller's vocabulary
    description: dict[str, Any]  # what a checkpoint records of the data
    fingerprint: str  # a hash of all the games

    @property
    def held_out(self) -> dict[str, Games]:
        return {"valid": self.valid, "test": self.test}


def _id_of(game: Example) -> str:
    return str(game["id"])


def _spaced(text: str, rules: int, characters: bool) -> str:
    """The text with one space between its words."""
    return " ".join(space_characters(text, rules, characters).split())


def _fingerprint(games: list[Example]) -> str:
    """It always splits messages by version 1 of the text rules, so that runs of any version give the same hash."""
    digest = hashlib.sha256()
    for game in games:
        said = []
        scenes = [game["target"]]
        for turn in game["rounds"]:
            message = _spaced(turn["message"], rules=1, characters=True)
            said.append((message, turn["peeked"]))
            scenes += [turn["before"], turn["after"]]
        digest.update(repr((game["id"], said)).encode())
        digest.update(np.stack(scenes).data)
    return digest.hexdigest()


def _sentences(games: Iterable[Example]) -> list[list[str]]:
    """The words of each message in the games."""
    return [message.split() for game in games for message in human_messages(game)]


@gc_paused()
def load_games(
    path: str | None,
    *,
    fields: tuple[str, ...],
    half: str,
    min_count: int | None,
    limits: Decoding,
    eval_limit: int | None,
    device: torch.device,
    start: Checkpoint | None = None,
    will_train: bool = True,
) -> CoDrawData:
    """Read the games at `path`, or without one generate the toy task, and print what was found.

    The checkpoint `start` brings the split and the vocabularies. If it holds only Drawers, the Teller gets a new one.
    """
    saved = start.model if start else {}
    if path:
        found = GameReader(fields).read_splits(path)
    else:
        print("No --data: using a small generated toy task")
        found = toy_games()

    # Sort the games by id, so that the halves do not depend on the file's order.
    for games in found.values():
        games.sort(key=_id_of)
    all_games = sorted(chain(*found.values()), key=_id_of)
    fingerprint = _fingerprint(all_games)
    splits, record = hold_out(found, lambda game: game["target"].tobytes().hex(), start, will_train=will_train)
    middle = len(splits["train"]) // 2
    halves = {"a": splits["train"][:middle], "b": splits["train"][middle:]}

    # Split the messages into words.
    splitting = saved.get("splitting") or choose_splitting(chain(*map(human_messages, splits["train"])))
    for game in all_games:
        for turn in game["rounds"]:
            text = unicodedata.normalize("NFC", turn["message"])
            turn["message"] = _spaced(text, **splitting)

    # Each network's vocabulary comes from the messages that it learns from.
    sentences = {name: _sentences(games) for name, games in halves.items()}
    imitated = _sentences(map(before_the_peek, halves[half]))
    if will_train and not all(sentences.values()):
        raise InputError("--data: one of the two halves of the training games has no messages")
    if will_train and not imitated:
        raise InputError(f"--data: no game in half {half} has a message before the Teller's peek at the canvas")
    min_count = min_count or default_min_count(len(sentences[half]), most=5)
    words = dict(saved.get("words") or {f"drawer_{name}": frequent_words(sentences[name], 1) for name in halves})
    if not start or not (start.is_resumed or "generator" in start.states):
        words["teller"] = ["\n", *frequent_words(imitated, min_count)]

    # Turn the words into ids.
    tokenizer = Tokenizer(words["teller"], limits)
    train = Games(halves[half], tokenizer, device)
    with_messages = Games([game for game in halves[half] if human_messages(before_the_peek(game))], tokenizer, device)
    valid = Games(splits["valid"][:eval_limit], tokenizer, device)
    test = Games(splits["test"][:eval_limit], tokenizer, device)
    rounds = {f"drawer_{name}": Rounds(games, device) for name, games in halves.items()}
    other_half = halves["b" if half == "a" else "a"]

    print(f"Examples: train {len(train):,}, valid {len(splits['valid']):,}, test {len(splits['test']):,}")
    print(f"The Teller imitates {len(with_messages):,} of its {len(train):,} games: those with a message before a peek")
    report_cut("train messages", [len(sentence) + 1 for sentence in imitated], limits.message_length)
    report_cut("train games", with_messages.lengths, limits.max_length)
    first = before_the_peek((with_messages or test).examples[0])
    print_first_input("\n".join(describe_scene(first["target"])), None, " | ".join(human_messages(first)) or None)

    description = {"task": "codraw", "words": words, "splitting": splitting, **record}
    return CoDrawData(train, with_messages, valid, test, rounds, other_half, words, min_count, description, fingerprint)
