"""Loading from Hugging Face, by name or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from common.errors import InputError, require


@contextmanager
def loading(role: str, name: str) -> Iterator[Any]:
    """Gives the `transformers` module, silenced. A failure names `role`, the flag."""
    transformers = require("transformers", "pretrained")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # damaged weights or a damaged tokeniser can raise nearly anything
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{role} {name}: cannot load it ({first_line})") from error


def from_pretrained(kind: str, name: str, role: str, **options: Any) -> Any:
    """What the class `kind` of transformers, such as "AutoTokenizer", loads. No code that comes with a model is run."""
    if kind.startswith("AutoModel"):
        # On CUDA, transformers would otherwise fetch kernels from the Hub, some of which have no backward pass.
        options = {"use_kernels": False, "use_safetensors": True, "dtype": torch.float32} | options
    with loading(role, name) as module:
        if kind == "AutoImageProcessor":  # at the top level of transformers 5.17, it needlessly asks for torchvision
            module = require("transformers.models.auto.image_processing_auto", "pretrained")
        return getattr(module, kind).from_pretrained(name, trust_remote_code=False, **options)
