"""The files in which a run, or --predict, writes its outputs."""

import json

from common.data.batches import Example
from common.evaluation import one_line
from common.files import json_lines


def _cell(value: object) -> str:
    """A cell that a spreadsheet does not take for a formula, and that opens no quotation."""
    text = one_line(value)
    if text.startswith('"'):
        return '"' + text.replace('"', '""') + '"'
    if text.startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def output_files(name: str, predictions: list[Example], lines: list[Example]) -> dict[str, str]:
    """NAME.jsonl has the predictions. NAME.txt has the texts of `lines` for sacrebleu, and NAME.tsv also their ids."""
    texts = [one_line(line["text"]) + "\n" for line in lines]
    table = [f"{_cell(line['id'])}\t{_cell(line['text'])}\n" for line in lines]
    return {
        f"{name}.jsonl": json_lines(predictions),
        f"{name}.txt": "".join(texts),
        f"{name}.tsv": "".join(table),
    }


def coco_results(predictions: list[Example]) -> dict[str, str]:
    """The file that the official COCO scorer reads, as its text by its name."""
    rows = [{"image_id": row["id"], "caption": row["text"]} for row in predictions]
    return {"coco_results.json": json.dumps(rows)}
