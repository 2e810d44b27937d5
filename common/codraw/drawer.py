"""The Drawers, which turn messages into a scene: a neural one, and the paper's nearest-neighbour baseline."""

from itertools import chain

import torch
from torch import Tensor, nn

from common.codraw.scenes import BOY, DEPTH, DEPTHS, FLIP, GIRL, HEIGHT, PIECES, PRESENT, SUBTYPE, SUBTYPES, WIDTH, X, Y
from common.data.batches import Example, Tensors
from common.errors import InputError, require
from common.models.generator import MASKED_LOGIT, frozen
from common.models.layers import Encoder, Words
from common.padding import FIRST_WORD, PAD, pad_rows, send
from common.progress import progress

GAMES_AT_ONCE = 128  # in evaluation
_OUTPUTS = {
    "add": 1,
    "subtype": SUBTYPES,
    "depth": DEPTHS,
    "flip": 2,
    "position": 2,
}  # each output's size for one piece
_PER_PIECE = sum(_OUTPUTS.values())
_CANVAS_BITS = (1 + DEPTHS + 2) * PIECES + 2 * SUBTYPES
_CHILDREN = slice(BOY, GIRL + 1)
_ADD_BIAS = -6.0  # the logit of adding a piece starts low, since a message asks for few of the 58


class _WordsWithDropout(Words):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__(vocab_size, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dropout(super().forward(tokens))


def _one_hot(values: Tensor, classes: int) -> Tensor:
    return values[..., None] == torch.arange(classes, device=values.device)


def _canvas_bits(canvas: Tensor) -> Tensor:
    """[N, 58, 6] -> [N, _CANVAS_BITS]: each piece's presence, depth and flip, and then the children's subtypes."""
    present = canvas[..., PRESENT, None]
    depths = _one_hot(canvas[..., DEPTH], DEPTHS)
    flips = _one_hot(canvas[..., FLIP], 2)
    pieces = torch.cat([present, depths, flips], 2) * present
    children = _one_hot(canvas[:, _CHILDREN, SUBTYPE], SUBTYPES) * present[:, _CHILDREN]
    return torch.cat([pieces.flatten(1), children.flatten(1)], 1)


def unit_positions(scenes: Tensor) -> Tensor:
    """[..., 58, 2], from 0 to 1 on the canvas."""
    across = scenes[..., X] / WIDTH
    down = scenes[..., Y] / HEIGHT
    return torch.stack([across, down], -1)


class Drawer(nn.Module):
    """Reads the latest message and its own canvas, and adds pieces to the canvas. It never moves or removes one.

    With `attention`, each piece also attends to the message's words, through an output layer that all pieces share.
    So the meaning of "small" or "facing left" is learned once, and not separately for each of the 58 pieces.
    """

    def __init__(self, words: list[str], width: int, attention: bool, dropout: float) -> None:
        super().__init__()
        self.ids = {word: i for i, word in enumerate(words, FIRST_WORD)}
        hidden = 2 * width  # the LSTM's two directions
        embedding = _WordsWithDropout(FIRST_WORD + len(words), width, dropout)
        self.encoder = Encoder(embedding, hidden, dropout=0, shortcut=False)
        self.from_bits = nn.Sequential(
            nn.Dropout(dropout / 2),
            nn.Linear(_CANVAS_BITS, hidden, bias=False),
        )
        self.from_positions = nn.Linear(2 * PIECES, hidden, bias=False)

        output = nn.Linear(hidden, PIECES * _PER_PIECE)
        nn.init.constant_(output.bias[::_PER_PIECE], _ADD_BIAS)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.ReLU(), output)

        self.dropout = nn.Dropout(dropout)
        self.per_word = nn.Linear(hidden, PIECES + _PER_PIECE) if attention else None

    def word_ids(self, messages: list[str]) -> Tensor:
        """Messages -> padded ids [N, S]. Unknown words are left out."""
        rows = []
        for message in messages:
            ids = map(self.ids.get, message.split())
            rows.append(list(filter(None, ids)))
        return send(pad_rows(rows), self.from_positions.weight.device)

    def read(self, words: Tensor) -> Tensors:
        """Encode messages [N, S] as a `summary` vector each. With attention, `pieces` holds a term of the outputs."""
        states, is_word, _, cells = self.encoder(words)
        summary = cells[:, 0]
        if self.per_word is None:
            return {"summary": summary}

        # Each word has an attention score for every piece, and one vector of values for all pieces.
        by_word = self.per_word(self.dropout(states))
        scores, values = by_word.split([PIECES, _PER_PIECE], 2)
        scores = scores.masked_fill(~is_word[..., None], MASKED_LOGIT).transpose(1, 2)  # [N, 58, S]

        # A piece's total attention score says how strongly the message names it. That raises its logit of being added.
        named = scores.logsumexp(2, keepdim=True)
        named = nn.functional.pad(named, (0, _PER_PIECE - 1))
        pieces = scores.softmax(2) @ values + named
        return {"summary": summary, "pieces": pieces}

    def forward(self, message: Tensors, canvas: Tensor) -> Tensors:
        """For each piece [N, 58, ...]: the logits of `add`, `subtype`, `depth` and `flip`, and its `position`."""
        bits = _canvas_bits(canvas)
        positions = unit_positions(canvas).flatten(1)
        trunk = message["summary"] + self.from_bits(bits) + self.from_positions(positions)
        raw = self.head(trunk).float().unflatten(1, (PIECES, _PER_PIECE))
        if "pieces" in message:
            raw = raw + message["pieces"]

        parts = raw.split(list(_OUTPUTS.values()), 2)
        outputs = dict(zip(_OUTPUTS, parts, strict=True))
        outputs["add"] = outputs["add"][..., 0]
        outputs["position"] = 2 * (outputs["position"] / 5).sigmoid()  # the paper's formula. 0 to 1 is on the canvas
        return outputs

    def _draw(self, message: Tensors, canvas: Tensor, understood: Tensor) -> Tensor:
        """The canvases [N, 58, 6] after one message each. `understood` [N] marks the messages with a known word."""
        outputs = self(message, canvas)
        is_absent = canvas[..., PRESENT] == 0
        add = (outputs["add"] > 0) & is_absent & understood[:, None]

        new = torch.zeros_like(canvas)
        new[..., PRESENT].fill_(1)
        new[..., X] = outputs["position"][..., 0] * WIDTH
        new[..., Y] = outputs["position"][..., 1] * HEIGHT
        new[..., DEPTH] = outputs["depth"].argmax(2)
        new[..., FLIP] = outputs["flip"].argmax(2)
        new[:, _CHILDREN, SUBTYPE] = outputs["subtype"][:, _CHILDREN].argmax(2)
        return torch.where(add[..., None], new, canvas)

    @torch.no_grad()
    def play(self, dialogues: list[list[str]]) -> Tensor:
        """N games of up to M messages -> canvases [N, M + 1, 58, 6]: the empty one, and one after each message.

        A game with fewer messages repeats its last canvas.
        """
        device = self.from_positions.weight.device
        canvas = torch.zeros(len(dialogues), PIECES, 6, device=device)

        # List the games that have a message in each round. Doing so in Python avoids waiting for the GPU.
        playing = []
        texts = []
        for turn in range(max(map(len, dialogues))):
            games = [game for game, messages in enumerate(dialogues) if turn < len(messages)]
            playing.append(games)
            texts += [dialogues[game][turn] for game in games]

        # Read all rounds' messages at once.
        words = self.word_ids(texts)
        messages = self.read(words)
        understood = words[:, 0] != PAD
        game_of_message = send(torch.tensor(list(chain(*playing))), device)

        # Draw them round by round.
        canvases = [canvas]
        rows = slice(0, 0)
        for games in playing:
            rows = slice(rows.stop, rows.stop + len(games))
            index = game_of_message[rows]
            message = {name: values[rows] for name, values in messages.items()}
            drawn = self._draw(message, canvas[index], understood[rows])
            canvas = canvas.index_copy(0, index, drawn)
            canvases.append(canvas)
        return torch.stack(canvases, 1)

    def draw(self, dialogues: list[list[str]]) -> Tensor:
        """The final canvases [N, 58, 6] of any number of games, on the CPU."""
        dialogues = [messages or [""] for messages in dialogues]  # `play` needs a message to read
        parts = []
        with frozen(self):
            for start in progress(range(0, len(dialogues), GAMES_AT_ONCE), "Drawing"):
                canvases = self.play(dialogues[start : start + GAMES_AT_ONCE])
                parts.append(canvases[:, -1].clone())  # a view would keep every round's canvas in memory
        return torch.cat(parts).cpu()


class NearestDrawer:
    """Finds the human message with the smallest edit distance, and draws the piece that a person drew for it.

    It stores the rounds in which a person added one piece and changed nothing else. If a message occurs twice, the
    later round is kept.
    """

    def __init__(self, games: list[Example]) -> None:
        self._rapidfuzz = require("rapidfuzz", "codraw")
        self._stored = {}  # a message -> a piece, and its six fields
        for game in games:
            for turn in game["rounds"]:
                before = turn["before"]
                after = turn["after"]
                (changed,) = (before != after).any(1).nonzero()
                if not turn["message"] or len(changed) != 1:
                    continue
                [piece] = changed
                if not before[piece, PRESENT]:
                    self._stored[turn["message"]] = piece, torch.from_numpy(after[piece])
        if not self._stored:
            raise InputError(
                "--nearest-drawer: no round in the judge's half of the training games adds exactly one piece"
            )
        self._nearest: dict[str, str] = {}  # a cache: each message seen so far -> the nearest stored message

    def draw(self, dialogues: list[list[str]]) -> Tensor:
        """The final canvases [N, 58, 6]. A piece that is named again is redrawn. Ties go to the earlier message."""
        stored = list(self._stored)
        new = list(set(chain(*dialogues)) - self._nearest.keys())
        levenshtein = self._rapidfuzz.distance.Levenshtein.distance
        for start in progress(range(0, len(new), 1024), "Finding the nearest messages"):
            chunk = new[start : start + 1024]
            distances = self._rapidfuzz.process.cdist(chunk, stored, scorer=levenshtein)
            for message, number in zip(chunk, distances.argmin(1), strict=True):
                self._nearest[message] = stored[number]

        canvases = torch.zeros(len(dialogues), PIECES, 6)
        for canvas, messages in zip(canvases, dialogues, strict=True):
            for message in filter(None, messages):
                piece, fields = self._stored[self._nearest[message]]
                canvas[piece] = fields
        return canvases
