"""BLEU (Papineni et al., 2002): n-gram counts, and the variants that are computed from them."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import islice

import torch
from torch import Tensor

from common.data.text import mostly_unspaced
from common.metrics.ngrams import ORDERS, match_ngrams, text_chunks
from common.padding import PAD

# What sacrebleu's `zh` makes a token of. Besides Chinese, that is most symbols from U+2001 on.
_ZH_CHARACTER = re.compile(
    r"[\u2001-\u2a6d\u2e80-\u2fdf\u2ff0-\u303f\u3100-\u312f\u31a0-\u31ef\u3200-\u4db5\u4e00-\u9fbb"
    r"\uf900-\ufa2d\ufa30-\ufa6a\ufa70-\ufad9\ufe10-\ufe1f\ufe30-\ufe4f\uff00-\uffef]"
)
_ENTITIES = {"&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}


def bleu_counts(candidates: Tensor, references: Tensor, shortest: bool = False) -> Tensor:
    """candidates [B, K, T], references [B, R, L] -> [B, K, 9]: 4 match counts, 4 totals, the reference length.

    That length is the one closest to the candidate's. With `shortest`, it is the shortest reference's.
    """
    own, theirs = match_ngrams(candidates, references)
    clipped = torch.minimum(own, theirs.amax(2, keepdim=True))
    # The sum runs over positions, so an n-gram that occurs `own` times is divided by `own`.
    shares = clipped / own.clamp(min=1)
    matches = shares.sum((1, 2)).round()  # [ORDERS, B * K]
    matches = matches.T.unflatten(0, candidates.shape[:2])

    length = (candidates != PAD).sum(-1, keepdim=True)  # [B, K, 1]
    orders = torch.arange(ORDERS, device=length.device)
    totals = (length - orders).clamp(min=0)

    lengths = (references != PAD).sum(-1)  # [B, R]
    lengths = lengths[:, None].expand(-1, candidates.shape[1], -1)
    wanted = 0 if shortest else length
    distance = (lengths - wanted + 0.25).abs()  # a tie goes to the shorter
    distance = distance.masked_fill(lengths == 0, torch.inf)
    nearest = distance.argmin(-1, keepdim=True)
    closest = lengths.gather(-1, nearest)
    return torch.cat([matches, totals, closest], -1)


def coco_bleu(counts: Tensor) -> Tensor:
    """[..., 9] -> the COCO scorer's BLEU-1 to 4 [..., 4], from 0 to 1. For a corpus, add up its counts first."""
    matches, totals, reference_length = counts.split([ORDERS, ORDERS, 1], -1)
    precisions = (matches + 1e-15) / (totals + 1e-9)
    orders = torch.arange(1, ORDERS + 1, device=counts.device)
    mean_logs = precisions.log().cumsum(-1) / orders

    ratio = (reference_length + 1e-9) / (totals[..., :1] + 1e-15)
    log_brevity = (1 - ratio).clamp(max=0)
    return (log_brevity + mean_logs).exp()


def _bleu(precisions: Tensor, ratio: Tensor) -> Tensor:
    """`ratio` is the references' length over the candidates'."""
    log_brevity = (1 - ratio).clamp(max=0)
    return (log_brevity + precisions.log().mean(-1)).exp()


def corpus_bleu(counts: Tensor) -> Tensor:
    """Summed counts [..., 9] -> sacrebleu's BLEU [...], from 0 to 1."""
    matches, totals, reference_length = counts.split([ORDERS, ORDERS, 1], -1)
    smoothed = 0.5 ** (matches == 0).cumsum(-1)  # the kth order without a match counts 2^-k matches
    precisions = torch.where(matches > 0, matches, smoothed) / totals.clamp(min=1)

    ratio = reference_length[..., 0] / totals[..., 0].clamp(min=1)

    # It is 0 without a matching word, or without a single 4-gram.
    no_match = matches[..., 0] == 0
    too_short = totals[..., -1] == 0
    return _bleu(precisions, ratio).masked_fill(no_match | too_short, 0)


def sentence_bleu(counts: Tensor, length_offset: int = 0) -> Tensor:
    """[..., 9] -> BLEU [...] from 0 to 1, with one added to the counts of 2-, 3- and 4-grams (Lin and Och, 2004)."""
    matches, totals, reference_length = counts.split([ORDERS, ORDERS, 1], -1)
    added = torch.arange(ORDERS, device=counts.device).clamp(max=1)
    precisions = (matches + added) / (totals + added).clamp(min=1)

    length = (totals[..., 0] + length_offset).clamp(min=1)
    ratio = (reference_length[..., 0] + length_offset) / length
    return _bleu(precisions, ratio)


def _split_at_ascii_signs(text: str) -> list[str]:
    """Split at punctuation, except apostrophes, hyphens that follow no digit, and . and , between digits."""
    text = re.sub(r"[!-&(-+/:-@\[-`{-~]|(?<=[0-9])-", r" \g<0> ", text)
    text = re.sub(r"([^0-9])([.,])", r"\1 \2 ", text)
    text = re.sub(r"([.,])([^0-9])", r" \1 \2", text)
    return text.split()


def tokenize_13a(text: str) -> list[str]:
    """The tokens of sacrebleu's default, and of the WMT's mteval-v13a."""
    text = text.replace("<skipped>", "").replace("-\n", "")
    for entity, sign in _ENTITIES.items():
        text = text.replace(entity, sign)
    return _split_at_ascii_signs(f" {text} ")


def _tokenize_zh(text: str) -> list[str]:
    return _split_at_ascii_signs(_ZH_CHARACTER.sub(r" \g<0> ", text.strip()))


def _tokenize_char(text: str) -> list[str]:
    return list("".join(text.split()))


# By their names in `sacrebleu -tok`.
TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "none": str.split,
    "13a": tokenize_13a,
    "zh": _tokenize_zh,
    "char": _tokenize_char,
}


def choose_tokenizer(references: Iterable[str], tokenized: bool) -> str:
    """The name in `TOKENIZERS` that suits a data set: `zh` for Chinese, `char` for other scripts without spaces."""
    if tokenized:
        return "none"
    sample = list(islice(references, 1000))
    if not mostly_unspaced(sample):
        return "13a"

    # Japanese has Chinese characters too, but about as many kana, which `zh` would leave in runs.
    letters = [sign for sign in "".join(sample) if sign.isalpha() and not sign.isascii()]
    chinese = _ZH_CHARACTER.findall("".join(letters))
    if len(chinese) > 0.9 * len(letters):
        return "zh"
    return "char"


def text_counts(
    texts: list[str], references: list[list[str]], tokenize: Callable[[str], list[str]], shortest: bool = False
) -> Tensor:
    """`bleu_counts` [N, 9] of texts, each with its references. As in sacrebleu, Unicode is not normalised."""
    chunks = text_chunks(texts, references, tokenize)
    counts = [bleu_counts(ours, theirs, shortest) for ours, theirs in chunks]
    return torch.cat(counts)[:, 0].double()


def _tokenize_codenn(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+|\S", unicodedata.normalize("NFC", text).lower())


def codenn_bleu(texts: list[str], references: list[list[str]]) -> Tensor:
    """The sentence BLEU [N] of Iyer et al. (2016): lower case, its own tokens, the shortest reference, lengths + 1."""
    counts = text_counts(texts, references, _tokenize_codenn, shortest=True)
    return sentence_bleu(counts, length_offset=1)
