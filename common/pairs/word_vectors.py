"""Pretrained word vectors, from word2vec's or GloVe's text format."""

from pathlib import Path

import torch
from torch import Tensor

from common.data.text import Vocabulary
from common.errors import InputError
from common.files import numbered_lines, read_text
from common.padding import FIRST_WORD


def read_word_vectors(path: Path, vocabulary: Vocabulary, width: int) -> tuple[Tensor, Tensor]:
    """The ids [N] of the vocabulary's words that the file has, and their vectors [N, width]."""
    lines = numbered_lines(read_text(path))
    if lines and len(header := lines[0][1].split()) == 2 and "".join(header).isdigit():  # word2vec's count and width
        lines = lines[1:]
    if lines and (found := len(lines[0][1].split()) - 1) != width:
        raise InputError(f"{path}: its vectors are {found} wide, not {width}. Set --embed-width {found}")
    ids, vectors = {word: i for i, word in enumerate(vocabulary.words, FIRST_WORD)}, {}
    for number, line in lines:
        if line.split(maxsplit=1)[0] in ids:
            word, *numbers = line.rsplit(maxsplit=width)  # a few of GloVe's words hold spaces
            try:
                vector = torch.tensor([float(x) for x in numbers])
                if len(vector) != width or not vector.isfinite().all():
                    raise ValueError
            except ValueError as error:
                raise InputError(f"{path}, line {number}: expected a word and {width} finite numbers") from error
            if word in ids:
                vectors[ids[word]] = vector
    if not vectors:
        raise InputError(f"{path}: it has no vector for any word of the vocabulary")
    print(f"{path}: vectors for {len(vectors):,} of {len(ids):,} words")
    return torch.tensor(list(vectors)), torch.stack(list(vectors.values()))
