"""Data and networks for a few examples, without a run."""

from types import SimpleNamespace

import torch

import discriminator_rl as script
from common.cli import fill_in
from common.data.text import RULES
from common.padding import pad_groups
from common.questions.data import Preprocessing, Split, load_questions
from common.questions.passages import Lexicon

DISCRIMINATORS = ("fluency", "relevance", "answerability")


def make_lexicon(words=(), tags=(), tokenized=False):
    return Lexicon(list(words), list(tags), tokenized, RULES)


def make_model(args, lexicon):
    model_class, settings = script.choose_model(args)
    return model_class(len(lexicon), lexicon.tag_count, args.dropout, **settings)


def make_task(examples, words, tokenized=False, device="cpu", **flags):
    """The `args`, a `lexicon` of these words, a `train` split of these examples, and a `model`."""
    args = script.Args(**{"width": 8, "embed_width": 6, "discriminator_width": 8} | flags)
    fill_in(args, window=40, passage_length=100, max_length=30)
    lexicon = make_lexicon(words, tokenized=tokenized)
    lengths = args.window, args.passage_length, args.max_length
    preprocessing = Preprocessing(lexicon, None, *lengths, args.answer == "none", args.copy, torch.device(device))
    train = Split("train", [{"id": n} | example for n, example in enumerate(examples)], preprocessing)
    return SimpleNamespace(args=args, lexicon=lexicon, train=train, model=make_model(args, lexicon).to(device))


def load_data(path=None, device="cpu", **changes):
    """With the script's defaults, except that every word enters the vocabulary."""
    options = {"fields": (), "subwords": None, "tokenized": "auto", "vocab_size": 2000, "min_count": 1}
    options |= {"with_tags": False, "window": 40, "passage_length": 100, "max_length": None}
    options |= {"hide_answer": False, "can_copy": True, "eval_limit": None, "device": torch.device(device)}
    return load_questions(path and str(path), **options | changes)


def whole_batch(split):
    return split.batch(list(range(len(split))))


def word_ids(split, texts):
    """Questions on one passage, as [1, K, T]."""
    lexicon = split.preprocessing.lexicon
    return pad_groups([[split.question_ids(lexicon.split(text)) for text in texts]])
