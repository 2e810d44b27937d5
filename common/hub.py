"""Loading from Hugging Face, by name or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
        raise InputError(f"{role} {name}: cannot load it ({str(error).strip().partition(chr(10))[0]})") from error
