"""A Hugging Face encoder-decoder's own tokeniser. Its ids stand after our four special ones, and its end is END."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.checkpoint import Checkpoint
from common.cli import inherit, refuse_idle
from common.errors import InputError
from common.hub import loading
from common.padding import END, FIRST_WORD


class Subwords:
    """`files` are the model's configuration and tokeniser, so that a checkpoint needs no download."""

    def __init__(self, model: str, prompt: str, files: dict[str, bytes]) -> None:
        self.description = {"model": model, "prompt": prompt, "files": files}
        self.model, self._prompt = model, prompt
        with loading("--model", model) as transformers, tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, Path(name).name).write_bytes(content)
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.longest = getattr(self.config, "max_position_embeddings", 2**20)

    def prompt(self, **fields: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: fields[match[1]], self._prompt)

    def _padded(self, rows: list[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.int32) for row in rows], batch_first=True)

    def _report(self, name: str, rows: list[list[int]], limit: int) -> None:
        unknown = sum(row.count(self.tokenizer.unk_token_id) for row in rows) / max(1, sum(map(len, rows)))
        cut = sum(len(row) > limit for row in rows)
        print(f"{name}, in --model's tokens: {cut:,} of {len(rows):,} cut to {limit}; {unknown:.1%} unknown")

    def inputs(self, texts: list[str], limit: int, name: str) -> Tensor:
        """[N, S]. One that is cut keeps its last token, the tokeniser's mark of the end."""
        rows, limit = self.tokenizer(texts, split_special_tokens=True).input_ids, min(limit, self.longest)
        self._report(name, rows, limit)
        return self._padded([[i + FIRST_WORD for i in row[:-1][: limit - 1] + row[-1:]] for row in rows])

    def _targets(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(text_target=texts, split_special_tokens=True).input_ids

    def targets(self, groups: list[list[str]], limit: int, name: str) -> Tensor:
        """[N, references, T], each closed by END unless it is cut."""
        rows, end, width = (
            self._targets([t for g in groups for t in g]),
            self.tokenizer.eos_token_id,
            max(map(len, groups)),
        )
        self._report(name, rows, limit)
        ids = ([END if i == end else i + FIRST_WORD for i in row[:limit]] for row in rows)
        padded = self._padded([next(ids) if n < len(group) else [] for group in groups for n in range(width)])
        return padded.unflatten(0, (len(groups), width))

    def lengths(self, texts: list[str]) -> list[int]:
        return list(map(len, self._targets(texts)))

    def decode(self, tokens: Tensor) -> list[str]:
        rows = [[i - FIRST_WORD for i in row if i >= FIRST_WORD] for row in tokens.tolist()]
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [" ".join(text.split()) for text in texts]


def is_pretrained(args: Any, init: Checkpoint | None) -> bool:
    return "pretrained" in init.model if init else bool(getattr(args, "model", None))


def choose_subwords(args: Any, init: Checkpoint | None, fields: str, idle: str) -> Subwords | None:
    """Those of --model or --init, if the generator is pretrained.

    `fields` may stand in the prompt, and `idle` are the flags of the small generator. Both have spaces between.
    """
    if not is_pretrained(args, init):
        refuse_idle(args, "model", "with --init, which brings the generator")
        refuse_idle(args, "prompt", "without --model")
        return None
    refuse_idle(args, idle, "to a pretrained generator")
    if init:
        inherit(args, {name: init.model["pretrained"][name] for name in ("model", "prompt")})
        return Subwords(**init.model["pretrained"])
    used = set(re.findall(r"\{(\w+)\}", args.prompt))
    if not used or not used <= set(fields.split()):
        raise InputError(
            f"--prompt {args.prompt}: its fields must be among {{{'}, {'.join(fields.split())}}}, and one is needed"
        )
    with loading("--model", args.model) as transformers, tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
        if not config.is_encoder_decoder:
            raise InputError(f"--model {args.model}: not an encoder-decoder. Name one, such as google/flan-t5-small")
        config.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False).save_pretrained(folder)
        return Subwords(args.model, args.prompt, {file.name: file.read_bytes() for file in Path(folder).glob("*.*")})
