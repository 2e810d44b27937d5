"""Describing new scenes with a trained Teller: `--predict`, and `common.load`."""

from pathlib import Path

from common.codraw.drawer import Drawer
from common.codraw.evaluation import PlayFlags, evaluate, games_page
from common.codraw.page import ClipArt
from common.codraw.teller import Teller
from common.data.splits import Example
from common.files import write_jsonl, write_text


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
