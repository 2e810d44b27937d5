"""What the scripts share: a core that knows no task, and a folder for each task. See docs/architecture.md."""

from common import _moved  # noqa: F401  (importing it makes the released module names work)
from common.loading import load

__all__ = ["load"]
