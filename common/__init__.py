"""What the scripts share: a core that knows no task, and a folder for each task. See docs/architecture.md."""

from common.task import load

__all__ = ["load"]
