"""A reward that needs no references: how well SigLIP (Zhai et al., 2023) finds a caption to fit its photo.

    python examples/grpo.py --model M --photos photos --reward-fn examples/siglip_reward.py:siglip

It also serves scst.py and beam_baseline.py, where --features names a folder of photos.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from common.data.photos import open_photo
from common.hub import from_pretrained, load_model

MODEL = "google/siglip-base-patch16-224"
WEIGHT = 10.0  # a photo's captions then differ about as much in this as in CIDEr-D

device = "cuda" if torch.cuda.is_available() else "cpu"
processor = from_pretrained("AutoProcessor", MODEL, "--reward-fn")
model = load_model("AutoModel", MODEL, "--reward-fn", torch.float32).to(device)


@cache
def photo_vector(photo: Path) -> Tensor:
    pixels = processor(images=open_photo(photo), return_tensors="pt").pixel_values
    return model.get_image_features(pixels.to(device)).pooler_output


@torch.no_grad()
def siglip(texts: list[str], examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The cosine of each caption and its photo. SigLIP was trained on texts that are padded to its full length."""
    ids = processor(text=texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
    captions = model.get_text_features(ids.to(device)).pooler_output
    photos = torch.cat([photo_vector(example["photo"]) for example in examples])
    cosines = (normalize(captions) * normalize(photos)).sum(1)
    return {"siglip": WEIGHT * cosines}
