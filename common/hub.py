"""Loading from Hugging Face, by name or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from common.errors import InputError, require
from common.files import read_json

Network = Any  # a model of transformers, which is an optional dependency


@contextmanager
def loading(role: str, name: str) -> Iterator[Any]:
    """Gives the `transformers` module, silenced. An error becomes an InputError that names the flag `role`."""
    transformers = require("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # a damaged or unknown model can raise nearly anything
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{role} {name}: cannot load it ({first_line})") from error


def from_pretrained(kind: str, name: str, role: str = "--model", **options: Any) -> Any:
    """What the class `kind` of transformers, such as "AutoTokenizer", loads. No code that comes with a model is run."""
    with loading(role, name) as transformers:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)


def adapted_model(name: str, role: str = "--model") -> str | None:
    """If `name` is a peft adapter, the model that it names as its base. That can be another adapter."""
    if name.startswith(("/", ".")) and not Path(name).exists():  # the library would complain of a bad name on the Hub
        raise InputError(f"{role} {name}: no such folder")
    with loading(role, name) as transformers:
        adapter = transformers.utils.find_adapter_config_file(name)
        return read_json(Path(adapter))["base_model_name_or_path"] if adapter else None


def base_model(name: str, role: str = "--model") -> str:
    """The whole model beneath any adapters. A model that is no adapter is its own base."""
    seen = [name]
    while base := adapted_model(seen[-1], role):
        if base in seen:
            raise InputError(f"{role} {name}: the adapter {base} names itself as its base model")
        seen.append(base)
    return seen[-1]


def load_model(kind: str, name: str, role: str = "--model", dtype: Any = torch.float32) -> Network:
    """A model of the class `kind`, with all of its weights. transformers would make up those that are missing.

    Only an encoder's pooler may be missing, as a classifier's is. A peft adapter is merged into its base model.
    """
    if base := adapted_model(name, role):
        with loading(role, name):
            return require("peft").PeftModel.from_pretrained(load_model(kind, base, role), name).merge_and_unload()

    # On CUDA, transformers would otherwise fetch kernels from the Hub, some of which have no backward pass.
    model, report = from_pretrained(
        kind, name, role, use_kernels=False, use_safetensors=True, dtype=dtype, output_loading_info=True
    )
    missing = sorted(report["missing_keys"])
    if kind == "AutoModel" and missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    elif missing:
        raise InputError(f"{role} {name}: it lacks {len(missing):,} of its weights, such as {', '.join(missing[:3])}")
    return model
