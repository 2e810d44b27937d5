"""CoDraw's neural Drawer. It sees the latest message and its own canvas, and only ever adds pieces."""

import torch
from torch import Tensor, nn

from common.codraw.data import read_messages
from common.codraw.scenes import BOY, DEPTH, DEPTHS, FLIP, GIRL, HEIGHT, PIECES, PRESENT, SUBTYPE, SUBTYPES, WIDTH, X, Y
from common.data.placement import send
from common.models.encoder import Encoder, Words
from common.models.generator import NEVER, Dropout, Tensors, take_rows
from common.padding import FIRST_WORD, PAD

_OUTPUTS = {"add": 1, "subtype": SUBTYPES, "depth": DEPTHS, "flip": 2, "position": 2}
_PER_PIECE = sum(_OUTPUTS.values())
_RELUCTANCE = -6.0  # the first logit of adding a piece, which few messages ask for


class _NoisyWords(Words):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__(vocab_size, width)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dropout(super().forward(tokens))


def _one_hot(values: Tensor, classes: int) -> Tensor:
    return values[..., None] == torch.arange(classes, device=values.device)


def unit_positions(scenes: Tensor) -> Tensor:
    """[..., 58, 2], from 0 to 1 on the canvas."""
    return torch.stack([scenes[..., X] / WIDTH, scenes[..., Y] / HEIGHT], -1)


class Drawer(nn.Module):
    """With `attention`, each piece also looks for its own words, and one head reads them for all pieces.

    What "small" or "facing left" means is then learned once, and not 58 times.
    """

    def __init__(self, words: list[str], width: int, attention: bool, dropout: float) -> None:
        super().__init__()
        self.ids = {word: i for i, word in enumerate(words, FIRST_WORD)}
        embedding = _NoisyWords(FIRST_WORD + len(words), width, dropout)
        self.encoder = Encoder(embedding, 2 * width, layers=1, brnn="concat", dropout=0, shortcut=False)
        self.from_bits = nn.Sequential(Dropout(dropout / 2), nn.Linear(6 * PIECES + 2 * SUBTYPES, 2 * width, False))
        self.from_positions = nn.Linear(2 * PIECES, 2 * width, bias=False)
        self.head = nn.Sequential(Dropout(dropout), nn.ReLU(), nn.Linear(2 * width, PIECES * _PER_PIECE))
        nn.init.constant_(self.head.get_parameter("2.bias")[::_PER_PIECE], _RELUCTANCE)
        self.dropout = Dropout(dropout)
        self.per_word = nn.Linear(2 * width, PIECES + _PER_PIECE) if attention else None

    def read(self, words: Tensor) -> Tensors:
        """All that follows from the messages [N, S] alone."""
        states, real, _, cells = self.encoder(words)
        if self.per_word is None:
            return {"summary": cells[:, 0]}
        scores, values = self.per_word(self.dropout(states)).split([PIECES, _PER_PIECE], 2)
        scores = scores.masked_fill(~real[..., None], NEVER).transpose(1, 2)  # [N, 58, S]
        found = nn.functional.pad(scores.logsumexp(2, keepdim=True), (0, _PER_PIECE - 1))  # adds to the "add" logit
        return {"summary": cells[:, 0], "pieces": scores.softmax(2) @ values + found}

    def forward(self, message: Tensors, canvas: Tensor) -> Tensors:
        """For each piece [N, 58, ...]: the logits of adding it and of its attributes, and its unit position."""
        present = canvas[..., PRESENT, None]
        bits = torch.cat([present, _one_hot(canvas[..., DEPTH], DEPTHS), _one_hot(canvas[..., FLIP], 2)], 2) * present
        children = _one_hot(canvas[:, BOY : GIRL + 1, SUBTYPE], SUBTYPES) * present[:, BOY : GIRL + 1]
        trunk = message["summary"] + self.from_bits(torch.cat([bits.flatten(1), children.flatten(1)], 1))
        trunk = trunk + self.from_positions(unit_positions(canvas).flatten(1))
        raw = self.head(trunk).float().unflatten(1, (PIECES, _PER_PIECE)) + message.get("pieces", 0)
        outputs = dict(zip(_OUTPUTS, raw.split(list(_OUTPUTS.values()), 2), strict=True))
        return outputs | {"add": outputs["add"][..., 0], "position": 2 * (outputs["position"] / 5).sigmoid()}

    def _draw(self, message: Tensors, canvas: Tensor, understood: Tensor) -> Tensor:
        outputs, pieces = self(message, canvas), torch.arange(PIECES, device=canvas.device)
        add = (outputs["add"] > 0) & (canvas[..., PRESENT] == 0) & understood[:, None]
        x, y = outputs["position"].unbind(2)
        depth, flip, subtype = (outputs[name].max(2).indices for name in ("depth", "flip", "subtype"))
        new = torch.stack([add, x * WIDTH, y * HEIGHT, depth, flip, subtype * ((pieces == BOY) | (pieces == GIRL))], 2)
        return canvas + new * add[..., None]

    @torch.no_grad()
    def play(self, dialogues: list[list[str]]) -> Tensor:
        """The canvases [N, M + 1, 58, 6], from the empty one to that after message M. Ended games keep their last."""
        device, rounds = self.from_positions.weight.device, max(map(len, dialogues))
        games = [[n for n, messages in enumerate(dialogues) if k < len(messages)] for k in range(rounds)]
        texts = [dialogues[n][k] for k, playing in enumerate(games) for n in playing]
        canvases = [torch.zeros(len(dialogues), PIECES, 6, device=device)]
        if texts:
            words = send(read_messages(texts, self.ids).long(), device)
            messages, numbers = self.read(words), torch.arange(len(texts), device=device)
            for playing, rows in zip(games, numbers.split(list(map(len, games))), strict=True):
                index = send(torch.tensor(playing), device)
                drawn = self._draw(take_rows(messages, rows), canvases[-1][index], words[rows, 0] != PAD)
                canvases.append(canvases[-1].index_copy(0, index, drawn))
        return torch.stack(canvases, 1)
