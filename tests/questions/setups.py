"""Tasks with a few examples, without a run."""

from types import SimpleNamespace

import torch

import discriminator_rl as script
from common.cli import fill_in
from common.data.text import RULES
from common.padding import pad_groups
from common.questions.data import Lexicon, Split
from common.questions.task import Asking, load_questions

DISCRIMINATORS = ("fluency", "relevance", "answerability")


def make_lexicon(words=(), tags=(), tokenized=False):
    return Lexicon({"lexicon": {"words": list(words), "tags": tags, "tokenized": tokenized}, "rules": RULES})


def make_task(examples, words, tokenized=False, device="cpu", **flags):
    """Its vocabulary is `words`, and its training split is `examples`."""
    args = script.Args(**{"width": 8, "embed_width": 6, "discriminator_width": 8} | flags)
    fill_in(args, window=40)
    lexicon = {"words": words, "tags": [], "tokenized": tokenized}
    description = {"lexicon": lexicon, "rules": RULES, "architecture": vars(args), "reading": vars(args)}
    task = Asking(args, description, None, torch.device(device), None)
    task.train = Split(task, "train", [{"id": n} | example for n, example in enumerate(examples)])
    return task


def load_task(data=None, device="cpu", resumed=None, **flags):
    """As a run loads it. `resumed` is the description that a stopped run has stored."""
    args = script.Args(data=data and str(data), **{"min_count": 1, "width": 8, "embed_width": 8} | flags)
    run = SimpleNamespace(args=args, init=None, resumed=resumed, earlier=resumed or {}, own_reward=None)
    run.device = torch.device(device)
    return load_questions(run)


def whole_batch(split):
    return split.batch(list(range(len(split))))


def word_ids(task, texts):
    """Questions on one passage, as [1, K, T]."""
    return pad_groups([[task.train.question_ids(task.lexicon.split(text)) for text in texts]])
