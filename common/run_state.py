"""How far a run has come. last.pt stores these fields under `progress`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    # The current phase
    phase: str = ""
    step: int = 0  # its updates so far
    history: list[dict[str, float]] = field(default_factory=list)  # the scores of its validations
    validations_since_best: int = 0
    flat: int = 0  # its last update in which some input's samples differed in reward

    # The whole run
    global_step: int = 0  # the updates of all phases
    first_steps: dict[str, int] = field(default_factory=dict)  # `global_step` when each phase was reached
    done: list[str] = field(default_factory=list)  # the phases that have made their last update
    best: dict[str, float] = field(default_factory=dict)  # each checkpoint's best score, by its name without .pt
    reward_fn: str | None = None  # a hash of the code of --reward-fn
    notes: dict[str, Any] = field(default_factory=dict)  # plain values that a script wants back after a resume

    # The log
    pending: list[dict[str, Any]] = field(default_factory=list)  # logged values that are not in metrics.jsonl yet
    file_sizes: dict[str, int] = field(default_factory=dict)  # the bytes in each log file
    tokens: int = 0  # that were learned from
    warned_flat: bool = False  # whether the run has warned that samples have equal rewards
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    wall: float = 0.0  # seconds in all

    def begin(self, phase: str) -> None:
        self.phase = phase
        self.step = 0
        self.history = []
        self.validations_since_best = 0
        self.flat = 0
