"""Whether a script is correct on a device: its toy task learns, resumes exactly, and has the CPU's gradient."""

import importlib
import json
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

_FLAGS: dict[str, dict[str, Any]] = {  # small enough for seconds on a CPU
    "scst": {"xe_epochs": 2},
    "beam_baseline": {"xe_epochs": 2},
    "a2c_seq2seq": {"xe_epochs": 2, "embed_width": 32, "critic_width": 16},
    "discriminator_rl": {
        "xe_epochs": 1,
        "embed_width": 32,
        "discriminator_width": 16,
        "fluency_epochs": 0.3,
        "relevance_epochs": 0.3,
        "answerability_epochs": 0.3,
    },
    "codraw_teller_rl": {"xe_epochs": 1, "embed_width": 32, "drawer_width": 32, "drawer_epochs": 1, "max_length": 40},
}
_RL_STEPS = 4


def _train(script: Any, folder: Path, **changes: Any) -> None:
    flags = _FLAGS[script.__name__] | {"width": 32, "eval_limit": 16, "rl_steps": _RL_STEPS, "run_dir": str(folder)}
    script.main(script.Args(**flags | changes))


def _supervised_losses(folder: Path) -> list[float]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["losses/xe_loss"] for row in rows if row["phase"] == "xe" and "losses/xe_loss" in row]


def _stop_and_resume(script: Any, folder: Path) -> None:
    """Stop the run by SIGTERM in its first RL update."""
    update = script._rl_update

    def interrupted(*arguments: Any, **options: Any) -> Any:
        signal.raise_signal(signal.SIGTERM)
        return update(*arguments, **options)

    with patch.object(script, "_rl_update", interrupted), suppress(SystemExit):
        _train(script, folder)
    if (folder / "results.json").exists():
        raise RuntimeError("SIGTERM did not stop the run")
    script.main(script.Args(run_dir=str(folder)))


def _last_weights(folder: Path) -> Tensor:
    state = torch.load(folder / "last.pt", weights_only=True)["states"]["generator"]
    return torch.cat([weight.flatten() for weight in state.values()])


def _one_update(script: Any, folder: Path, start: Path, cuda: bool, rollouts: list[Tensor]) -> tuple[float, Tensor]:
    """The policy loss and the gradient of one RL update from the checkpoint `start`, without TF32 or dropout.

    Devices draw different random numbers. So the first call keeps its samples in `rollouts`, and the next uses them.
    """
    decoder_name = "sample" if hasattr(script, "sample") else "beam_search"
    decoder = getattr(script, decoder_name)
    update = script._rl_update
    losses = []
    gradients: list[Tensor] = []

    def same_rollout(*arguments: Any, **options: Any) -> Tensor:
        tokens = decoder(*arguments, **options)
        rollouts.append(tokens)
        return rollouts[0].to(tokens.device)

    def note_gradient(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = optimizer.param_groups[0]["params"]
        gradients.extend(weight.grad.flatten().cpu() for weight in weights if weight.grad is not None)

    def watched(*arguments: Any, **options: Any) -> Any:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        with register_optimizer_step_pre_hook(note_gradient), patch.object(script, decoder_name, same_rollout):
            log = update(*arguments, **options)
        losses.append(log["losses/policy_loss"].item())
        return log

    flags = {"init": str(start), "rl_steps": 1, "dropout": 0, "eval_limit": 2, "cuda": cuda, "run_dir": str(folder)}
    with patch.object(script, "_rl_update", watched):
        script.main(script.Args(**flags))
    return losses[0], torch.cat(gradients)


def check_toy(name: str, folder: str) -> dict[str, float]:
    """The supervised loss at first and at last, and three differences that should be 0 or near it."""
    torch.set_num_threads(1)
    script = importlib.import_module(name)
    whole = Path(folder, "whole")
    resumed = Path(folder, "resumed")
    _train(script, whole)
    _stop_and_resume(script, resumed)

    rollouts: list[Tensor] = []
    cpu_loss, cpu_gradient = _one_update(script, Path(folder, "cpu"), whole / "xe.pt", False, rollouts)
    loss, gradient = _one_update(script, Path(folder, "device"), whole / "xe.pt", True, rollouts)
    losses = _supervised_losses(whole)
    return {
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "resume": (_last_weights(whole) - _last_weights(resumed)).abs().max().item(),
        "loss": abs(loss - cpu_loss) / max(1, abs(cpu_loss)),
        "gradient": ((gradient - cpu_gradient).norm() / cpu_gradient.norm()).item(),
    }
