"""Reading and loading data as the scripts do, without training."""

import scst
from common.data.caption_files import CaptionReader
from common.pairs.files import PairReader
from common.questions.files import QuestionReader

from small_runs import main_locals


def read_captions(path, fields=()):
    return CaptionReader(fields).read_splits(path)


def read_pairs(path, fields=()):
    return PairReader(fields).read_splits(path)


def read_questions(path, fields=()):
    return QuestionReader(fields).read_splits(path)


def caption_data(**flags):
    return main_locals(scst, {"cuda": False, "width": 8} | flags).data


def whole(split):
    return split.batch(list(range(len(split))))
