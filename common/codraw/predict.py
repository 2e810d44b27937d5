"""A trained Teller on new scenes, for --predict and `common.load`."""

from collections.abc import Iterable
from typing import Any

import torch

from common.checkpoint import Checkpoint, decoding_from
from common.codraw.data import Games
from common.codraw.drawer import Drawer
from common.codraw.evaluate import drawing_columns, tell, text_columns
from common.codraw.files import GameReader, scene_in
from common.codraw.page import ClipArt, games_page
from common.codraw.teller import Teller
from common.codraw.tokenizer import Decoding, Tokenizer
from common.data.batches import row_of
from common.data.records import Record
from common.errors import InputError, input_list
from common.files import json_lines
from common.models.generator import require_class


class Describer:
    """The checkpoint's Teller. `fields` says which column of an input holds the scene, as --fields does."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoding: Decoding,
        device: torch.device,
        model_class: Any = Teller,
        fields: tuple[str, ...] = (),
    ) -> None:
        checkpoint.require_generator()
        words = checkpoint.model["words"]["teller"]
        self.args = decoding
        self.device = device
        self.tokenizer = Tokenizer(words, decoding)
        self._reader = GameReader(fields, need_output=False)

        # The architecture also records the Drawers' sizes, and how the Teller's data was chosen.
        sizes = {}
        for name, size in checkpoint.model["architecture"].items():
            if name not in ("half", "min_count") and not name.startswith("drawer_"):
                sizes[name] = size
        require_class(checkpoint, model_class)
        self.model: Teller = model_class(words, 0.0, decoding.message_length, **sizes)
        checkpoint.restore(generator=self.model)
        self.model.to(device).eval()

    def generate(self, inputs: Iterable[str | dict[str, Any]]) -> list[str]:
        """A text for each scene string, or record with one under `abs_t`. The text has a message on each line."""
        [column] = self._reader.given.get("abs_t", ["abs_t"])
        games = []
        for n, scene in enumerate(input_list(inputs)):
            if isinstance(scene, dict):
                scene = Record(scene, "", n).get(column)
            games.append({"target": scene_in({"abs_t": scene}, "abs_t", f"inputs[{n}]"), "rounds": []})
        if not games:
            return []
        return tell(self.model, Games(games, self.tokenizer, self.device)).texts

    def predict(self, path: str, partner_and_judge: tuple[Drawer, Drawer] | None, art: ClipArt) -> dict[str, str]:
        """What --predict writes, as the files' texts by name: the messages, and what the Drawers draw from them."""
        games = Games(self._reader.read_examples(path), self.tokenizer, self.device)
        told = tell(self.model, games)
        columns = text_columns(told, games)
        if partner_and_judge:
            partner, judge = partner_and_judge
            columns |= drawing_columns(partner.draw(told.dialogues), judge.draw(told.dialogues), games)
        predictions = [row_of(columns, n) for n in range(len(games))]

        files = {"predictions.jsonl": json_lines(predictions)}
        if partner_and_judge:
            files["games.html"] = games_page(games.examples, {"Teller": predictions}, judge, art)
        else:
            print("The checkpoint holds no Drawers, so the messages are not drawn or scored")
        return files


def load_model(
    checkpoint: Checkpoint, device: torch.device, generator_class: Any, options: dict[str, Any]
) -> Describer:
    if options.get("eval_beam_size", 1) > 1:
        raise InputError("load: a Teller has no option beam_size, as it decodes greedily")
    decoding = decoding_from(Decoding, options)
    return Describer(checkpoint, decoding, device, generator_class or Teller, options.get("fields", ()))
