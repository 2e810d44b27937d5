"""A reward for outputs that a search finds: how well a sentence encoder matches each to its own reference.

    python a2c_seq2seq.py --data pairs.csv --reward-fn examples/title_reward.py:found_by_title

An output is paid for meaning what its reference means, in any words. It is not paid for what all references have in
common, so one generic output for every input earns nothing.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from common.hub import from_pretrained, load_model

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHT = 3.0  # an input's samples then differ about as much in this as in the reciprocal rank of --reward retrieval
REPEAT_PENALTY = 0.15  # for each repeated word. The encoder likes a keyword better for being said twice


class SentenceEncoder:
    """Texts -> unit vectors [N, D]: the mean of a Hugging Face encoder's states. `prefix` goes before each text."""

    def __init__(self, name: str, prefix: str = "", bf16: bool = False) -> None:
        self.prefix = prefix
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = from_pretrained("AutoTokenizer", name)
        self.model = load_model("AutoModel", name, dtype=torch.bfloat16 if bf16 else torch.float32).to(self.device)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        distinct = sorted(dict.fromkeys(texts), key=len)  # texts of similar length need little padding
        vectors: dict[str, Tensor] = {}
        for start in range(0, len(distinct), 64):
            chunk = distinct[start : start + 64]
            prefixed = [self.prefix + text for text in chunk]
            inputs = self.tokenizer(prefixed, padding=True, truncation=True, max_length=128, return_tensors="pt")
            states = self.model(**inputs.to(self.device)).last_hidden_state.float()
            sums = (states * inputs.attention_mask[..., None]).sum(1)
            vectors |= dict(zip(chunk, normalize(sums).cpu(), strict=True))
        return torch.stack([vectors[text] for text in texts])


@cache
def encoder() -> SentenceEncoder:
    """On a CPU with bfloat16 instructions, they make the encoder several times as fast."""
    return SentenceEncoder(MODEL, bf16=torch.cpu.get_capabilities().get("avx512_bf16", False))


def found_by_title(texts: list[str], examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """An output's cosine with its own first reference, minus its mean cosine with those of the whole batch."""
    outputs = encoder()(texts)
    titles = encoder()([example["refs"][0] for example in examples])
    lead = (outputs * (titles - titles.mean(0))).sum(1)
    repeats = torch.tensor([len(words) - len(set(words)) for words in map(str.split, texts)])
    return {"title": WEIGHT * lead, "repeats": -REPEAT_PENALTY * repeats}
