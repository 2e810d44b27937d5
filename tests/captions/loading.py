"""Reading and loading data as the scripts do, without training."""

import scst
from common.captions.task import load_captions
from common.data.caption_files import CaptionReader
from common.pairs.files import PairReader
from common.questions.files import QuestionReader
from common.run import Run


def read_captions(path, fields=()):
    return CaptionReader(fields).read_splits(path)


def read_pairs(path, fields=()):
    return PairReader(fields).read_splits(path)


def read_questions(path, fields=()):
    return QuestionReader(fields).read_splits(path)


def caption_task(**flags):
    run = Run(scst.Args(**{"cuda": False, "width": 8} | flags), "scst", "captioning")
    return load_captions(run)


def whole(split):
    return split.batch(list(range(len(split))))
