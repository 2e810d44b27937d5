"""A vision-language model's frozen tower sees a prompt's photos once. What it makes of them is cached on disk."""

import hashlib
import inspect
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from common import ranks
from common.data.photos import cache_folder
from common.data.subwords import Subwords
from common.errors import require
from common.files import write_bytes
from common.hub import Network
from common.models.generator import frozen
from common.models.hugging_face import checksum, vision_weights
from common.prompts.samples import Inputs

_checksums: WeakKeyDictionary[Network, int] = WeakKeyDictionary()  # of each model's tower


def photo_inputs(model: Network, subwords: Subwords, processed: dict[str, Tensor]) -> Inputs:
    """What the model needs of the processor's output beside the ids, with the tower's output in place of the pixels."""
    tower = model.base_model.get_image_features
    pixels = {name: processed[name] for name in inspect.signature(tower).parameters if name in processed}
    if model not in _checksums:
        _checksums[model] = int(checksum(vision_weights(model, subwords)))
    digest = hashlib.sha256()
    for name, tensor in pixels.items():
        digest.update(f"{name} {tensor.shape}".encode() + tensor.numpy().tobytes())
    bf16 = model.dtype == torch.bfloat16
    folder = cache_folder(f"{model.config.model_type}_{_checksums[model]:x}_{bf16}")
    file = folder / f"{digest.hexdigest()[:32]}.pt"

    # The tower runs in the precision of its weights, so training and evaluation get the same features.
    if not file.exists():
        with frozen(model), torch.autocast(model.device.type, enabled=bf16, dtype=torch.bfloat16):
            output = tower(**{name: tensor.to(model.device) for name, tensor in pixels.items()}, return_dict=True)
        write_bytes(file, ranks.to_bytes(vars(output) | {"last_hidden_state": None}))
    features = require("transformers.modeling_outputs").BaseModelOutputWithPooling()
    for name, value in torch.load(file, model.device, weights_only=True).items():
        features[name] = value

    left_out = ("input_ids", "attention_mask", "pixel_", "image_patches")
    others = {name: tensor.to(model.device) for name, tensor in processed.items() if not name.startswith(left_out)}
    return others | {"mm_encoder_outputs": {"image": features}}
