"""Reads pretrained word vectors in word2vec's or GloVe's text format."""

import math
import re
from pathlib import Path

import torch

from common.errors import InputError
from common.files import numbered_lines, read_text
from common.models.layers import Words
from common.padding import FIRST_WORD
from common.progress import progress


@torch.no_grad()
def load_word_vectors(table: Words, path: Path, words: list[str]) -> None:
    """Copy the file's vectors into the embedding table of these words. Words that the file lacks keep theirs."""
    ids = {word: i for i, word in enumerate(words, FIRST_WORD)}
    width = table.embedding_dim
    found = 0
    for number, line in progress(list(numbered_lines(read_text(path))), f"Reading {path}"):
        word, *numbers = line.rsplit(maxsplit=width)  # a few of GloVe's words contain spaces
        is_header = re.fullmatch(r"\d+ \d+", line)  # word2vec's first line has the file's size
        if word not in ids or is_header:
            continue
        try:
            vector = list(map(float, numbers))
        except ValueError:
            vector = []
        if len(vector) != width or not all(map(math.isfinite, vector)):
            raise InputError(f"{path}, line {number}: expected --embed-width {width} finite numbers")
        table.weight[ids[word]] = torch.tensor(vector) / table.scale
        found += 1
    if not found:
        raise InputError(f"{path}: it has no vector of --embed-width {width} for any word of the vocabulary")
    print(f"{path}: vectors for {found:,} of {len(ids):,} words")
