"""CoDraw's two cheap controls: a Teller that fills in a template, and a linear Drawer that gives no reward.

    python -m benchmarks.codraw_controls --data data/codraw

It prints the similarity of what the linear Drawer draws from people's messages, and from the template's.
`benchmarks.judge` scores a finished run's Teller beside both.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from benchmarks.table import markdown
from common.checkpoint import Checkpoint
from common.cli import launch
from common.codraw import scenes
from common.codraw.data import CoDrawData, Games, RoundBatch, Rounds, human_messages, load_games
from common.codraw.drawer import Drawer, unit_positions
from common.codraw.tokenizer import Decoding
from common.errors import InputError

_CPU = torch.device("cpu")
_UPDATES = 600
_BATCH_SIZE = 256
_LR = 0.05

# The template's words. A piece keeps its name in `scenes.NAMES`, unless people call it something else.
_NAMES = {"spring rider": "bee", "hot-air balloon": "hot air balloon", "campfire": "fire"}
_SIZES = ("large", "medium", "small")
_FACES = ("angry", "happy", "smiling", "sad", "surprised")
_POSES = ("standing arms out", "arms up", "kicking", "running", "sitting cross legged", "sitting legs out", "waving")
_COLUMNS = ("on far left", "on left", "in middle", "on right", "on far right")
_ROWS = ("at top", "at horizon", "", "at bottom")
_DIRECTIONS = ("facing right", "facing left")


@dataclass
class Args:
    data: str | None = None
    """CoDraw_1_0.json, gzipped or not, or its folder; without it, the generated toy task"""
    half: Literal["a", "b"] = "a"
    """the Teller's half of the training games. The Drawers that give the scores learn from the other half"""
    drawers: str | None = None
    """also score with the neural judge in this checkpoint, such as a run's best.pt or drawer_b.pt"""


def _band(names: tuple[str, ...], position: int, extent: int) -> str:
    """The name of the band that holds the position, if the canvas is cut into equal bands. Pieces can lie off it."""
    number = position * len(names) // extent
    return names[min(max(number, 0), len(names) - 1)]


def template_messages(scene: Tensor) -> list[str]:
    """One message for each piece of a scene [58, 6], such as "small bee in middle facing right"."""
    messages = []
    for piece, x, y, depth, flip, subtype in scenes.placed_pieces(scene):
        name = _NAMES.get(scenes.NAMES[piece], scenes.NAMES[piece])
        if piece in (scenes.BOY, scenes.GIRL):
            pose, expression = divmod(subtype, scenes.EXPRESSIONS)
            name = f"{_FACES[expression]} {name} {_POSES[pose]}"
        column = _band(_COLUMNS, x, scenes.WIDTH)
        row = _band(_ROWS, y, scenes.HEIGHT)
        messages.append(" ".join(filter(None, [_SIZES[depth], name, column, row, _DIRECTIONS[flip]])))
    return messages


def _features(message: str) -> list[str]:
    words = message.split()
    return [*words, *map(" ".join, pairwise(words))]


class LinearDrawer(nn.Module):
    """A linear model on a message's words and pairs of words. It does not see the canvas, and only ever adds pieces.

    A message gives a logit of adding each piece, and one set of attributes for all the pieces that it adds.
    """

    def __init__(self, messages: list[str]) -> None:
        super().__init__()
        counts = Counter(chain.from_iterable(map(_features, messages)))
        frequent = [feature for feature, count in counts.items() if count >= 3]
        self.ids = {feature: i for i, feature in enumerate(frequent, 1)}  # 0 is in every message, and holds the biases
        self.sizes = {"add": scenes.PIECES, "position": 2, "depth": scenes.DEPTHS, "flip": 2}
        self.sizes |= {"pose": scenes.POSES, "expression": scenes.EXPRESSIONS}
        self.weights = nn.EmbeddingBag(1 + len(frequent), sum(self.sizes.values()), mode="sum")
        nn.init.zeros_(self.weights.weight)
        nn.init.constant_(self.weights.weight[0, : scenes.PIECES], -4)  # a message asks for few of the pieces

    def forward(self, messages: list[str]) -> dict[str, Tensor]:
        """Each of the outputs in `sizes`, as [messages, size]. `position` is from 0 to 1, and the others are logits."""
        ids: list[int] = []
        offsets = []
        for message in messages:
            offsets.append(len(ids))
            ids += [0, *filter(None, map(self.ids.get, _features(message)))]
        sums = self.weights(torch.tensor(ids), torch.tensor(offsets))
        outputs = dict(zip(self.sizes, sums.split(list(self.sizes.values()), 1), strict=True))
        outputs["position"] = 0.5 + outputs["position"] / 20  # so that one learning rate suits positions and logits
        return outputs

    def loss(self, batch: RoundBatch) -> Tensor:
        """Predict which pieces the human Drawer added, and their attributes. It is a mean over the rounds."""
        outputs = self(batch.messages)
        is_added = batch.added[..., scenes.PRESENT]
        loss = binary_cross_entropy_with_logits(outputs["add"], is_added, 1 + 2 * is_added, reduction="sum")

        rounds, pieces = is_added.nonzero(as_tuple=True)
        added = batch.added[rounds, pieces]  # [added pieces, 6]
        loss += 20 * (outputs["position"][rounds] - unit_positions(added)).square().sum()
        for name, field in {"depth": scenes.DEPTH, "flip": scenes.FLIP}.items():
            loss += cross_entropy(outputs[name][rounds], added[:, field].long(), reduction="sum")

        is_child = (pieces == scenes.BOY) | (pieces == scenes.GIRL)
        subtypes = added[is_child, scenes.SUBTYPE].long()
        labels = {"pose": subtypes // scenes.EXPRESSIONS, "expression": subtypes % scenes.EXPRESSIONS}
        for name, label in labels.items():
            loss += cross_entropy(outputs[name][rounds[is_child]], label, reduction="sum")
        return loss / len(batch.messages)

    @torch.no_grad()
    def draw(self, dialogues: list[list[str]]) -> Tensor:
        """The final canvases [N, 58, 6]. A piece stays as it was first drawn."""
        canvases = torch.zeros(len(dialogues), scenes.PIECES, 6)
        for canvas, messages in zip(canvases, dialogues, strict=True):
            for message in filter(None, messages):
                outputs = {name: values[0] for name, values in self([message]).items()}
                new = torch.zeros_like(canvas)
                new[:, scenes.PRESENT] = 1
                new[:, scenes.X] = outputs["position"][0] * scenes.WIDTH
                new[:, scenes.Y] = outputs["position"][1] * scenes.HEIGHT
                new[:, scenes.DEPTH] = outputs["depth"].argmax()
                new[:, scenes.FLIP] = outputs["flip"].argmax()
                subtype = outputs["pose"].argmax() * scenes.EXPRESSIONS + outputs["expression"].argmax()
                new[scenes.BOY : scenes.GIRL + 1, scenes.SUBTYPE] = subtype

                add = (outputs["add"] > 0) & (canvas[:, scenes.PRESENT] == 0)
                canvas[add] = new[add]
        return canvases


@torch.enable_grad()
def train_linear_drawer(rounds: Rounds) -> LinearDrawer:
    """The same rounds always give the same Drawer, so runs of any seed are judged alike."""
    drawer = LinearDrawer([turn["message"] for turn in rounds.examples])
    optimizer = torch.optim.Adam(drawer.parameters(), eps=1e-3, fused=True)  # a large epsilon slows the rare words
    generator = torch.Generator().manual_seed(0)
    for update in range(_UPDATES):
        optimizer.param_groups[0]["lr"] = _LR * (1 - update / _UPDATES)
        index = torch.randint(len(rounds), (_BATCH_SIZE,), generator=generator)
        drawer.loss(rounds.batch(index.tolist())).backward()
        optimizer.step()
        optimizer.zero_grad()
    return drawer


def read_games(path: str | None, half: str, checkpoint: Checkpoint | None, fields: tuple[str, ...] = ()) -> CoDrawData:
    """With a checkpoint, the games are split as they were in its run."""
    return load_games(
        path, fields=fields, half=half, min_count=1, limits=Decoding(), eval_limit=None, device=_CPU, start=checkpoint
    )


def neural_judge(checkpoint: Checkpoint, half: str) -> Drawer:
    """The checkpoint's Drawer of the other half."""
    name = "drawer_b" if half == "a" else "drawer_a"
    if name not in checkpoint.states:
        raise InputError(f"{checkpoint.path}: it does not hold {name}, the judge of a Teller of half {half}")
    sizes = checkpoint.model["architecture"]
    drawer = Drawer(checkpoint.model["words"][name], sizes["drawer_width"], sizes["drawer_attention"], dropout=0)
    checkpoint.restore(**{name: drawer})
    return drawer


def control_dialogues(games: Games) -> dict[str, list[list[str]]]:
    """What people said in each game, and what the template says."""
    return {
        "people": list(map(human_messages, games.examples)),
        "template": list(map(template_messages, games.scenes)),
    }


def similarities(drawer: Drawer | LinearDrawer, dialogues: list[list[str]], games: Games) -> list[float]:
    return scenes.scene_similarity(drawer.draw(dialogues), games.scenes).tolist()


def main(args: Args) -> None:
    checkpoint = Checkpoint.load(Path(args.drawers), "--drawers") if args.drawers else None
    drawers: dict[str, Drawer | LinearDrawer] = {}
    if checkpoint:
        drawers["judge"] = neural_judge(checkpoint, args.half)
    data = read_games(args.data, args.half, checkpoint)
    drawers["linear"] = train_linear_drawer(Rounds(data.other_half, _CPU))

    dialogues = control_dialogues(data.test)
    cells = [["Drawer", *dialogues]]
    for name, drawer in drawers.items():
        means = [fmean(similarities(drawer, said, data.test)) for said in dialogues.values()]
        cells.append([name, *(f"{mean:.2f}" for mean in means)])
    print(f"\nThe mean similarity on {len(data.test):,} test games:\n\n{markdown(cells)}")


if __name__ == "__main__":
    launch(main, Args)
