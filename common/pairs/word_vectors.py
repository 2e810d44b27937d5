"""Pretrained word vectors, from word2vec's or GloVe's text format."""

from pathlib import Path

import torch
from torch import Tensor

from common.data.text import Vocabulary
from common.errors import InputError
from common.files import numbered_lines, read_text
from common.padding import FIRST_WORD


def _is_header(line: str) -> bool:
    """A word2vec file opens with the number of words and their width."""
    parts = line.split()
    return len(parts) == 2 and all(part.isdigit() for part in parts)


def _vector(numbers: list[str], width: int, where: str) -> Tensor:
    problem = f"{where}: expected a word and {width} finite numbers"
    try:
        vector = torch.tensor([float(number) for number in numbers])
    except ValueError as error:
        raise InputError(problem) from error
    if len(vector) != width or not vector.isfinite().all():
        raise InputError(problem)
    return vector


def read_word_vectors(path: Path, vocabulary: Vocabulary, width: int) -> tuple[Tensor, Tensor]:
    """The ids [N] of the vocabulary's words that the file has, and their vectors [N, width]."""
    lines = numbered_lines(read_text(path))
    if lines and _is_header(lines[0][1]):
        lines = lines[1:]
    if lines:
        file_width = len(lines[0][1].split()) - 1
        if file_width != width:
            raise InputError(f"{path}: its vectors are {file_width} wide, not {width}. Set --embed-width {file_width}")

    ids = {word: i for i, word in enumerate(vocabulary.words, FIRST_WORD)}
    vectors = {}
    for number, line in lines:
        if line.split(maxsplit=1)[0] not in ids:
            continue
        word, *numbers = line.rsplit(maxsplit=width)  # a few of GloVe's words hold spaces
        vector = _vector(numbers, width, f"{path}, line {number}")
        if word in ids:
            vectors[ids[word]] = vector

    if not vectors:
        raise InputError(f"{path}: it has no vector for any word of the vocabulary")
    print(f"{path}: vectors for {len(vectors):,} of {len(ids):,} words")
    return torch.tensor(list(vectors)), torch.stack(list(vectors.values()))
