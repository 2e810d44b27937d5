"""One run: its device, logging, saving and resuming. The loops themselves stay in the scripts."""

import ctypes
import dataclasses
import json
import math
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from common import ranks
from common.checkpoint import Checkpoint
from common.data.splits import Batches, Example, stable_hash
from common.errors import InputError
from common.files import write_json, write_jsonl, write_text
from common.own_reward import OwnReward
from common.report import Evaluation, closing_table
from common.run_folder import FORMAT, RunFolder
from common.tracking import Tracker

_LOG_EVERY = 10  # updates are logged as their mean, so that the device is read only this often
_FLAT_ROWS = 3  # so many of those rows without any advantage bring a warning


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back after every update, and then pays a fault for each of their pages."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, for the caller to act on between updates. A second Ctrl-C acts at once."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        if number == signal.SIGINT and caught:
            raise KeyboardInterrupt
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _over_ranks(values: dict[str, Any]) -> dict[str, float]:
    means = ranks.average(torch.tensor(list(map(float, values.values())), dtype=torch.double))
    return dict(zip(values, means.tolist(), strict=True))


class Run:
    """`args` is a script's `Args`. `metric` names the score that picks checkpoints.

    With --reward-fn, `own_reward` is that function. Its mean then picks best.pt, and `metric` only xe.pt.
    `former` holds the defaults that earlier releases recorded for flags whose default is now None.
    """

    def __init__(self, args: Any, script: str, metric: str, former: dict[str, Any] | None = None) -> None:
        self._started, self._args, self._script = time.monotonic(), args, script
        settings = json.loads(json.dumps(dataclasses.asdict(args)))
        self.device, self.rank = ranks.join(args.cuda), ranks.rank()
        self.own_reward = OwnReward(args.reward_fn) if getattr(args, "reward_fn", None) else None
        self._xe_metric, self._metric = metric, "reward" if self.own_reward else metric
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.manual_seed(stable_hash(args.seed))
        _keep_freed_memory()
        self._folder = RunFolder(args, script, settings, former or {})
        self.dir, self.finished = self._folder.path, self._folder.finished
        if self.finished:
            print(f"{self.dir} holds a finished run, which is left as it is")
        tracked = args.track and not self.finished and not self.rank
        self._tracker = Tracker(args, self.dir.name, settings) if tracked else None
        self._last: Checkpoint | None = None
        self._progress: dict[str, Any] = {
            "phase": "xe", "step": 0, "done": [], "global_step": 0, "tokens": 0, "best": {}, "stale": 0,
            "history": [], "pending": [], "metrics_bytes": 0, "seconds": {}, "wall": 0.0,
        }  # fmt: skip
        self._speed = (self._started, 0)  # the time and token count of the last logged row
        self.validation_due, self._flat_rows = False, 0

    def open(self, model: dict[str, Any], fingerprint: str) -> None:
        """Start the folder, or take up what it holds.

        `model` goes into every checkpoint: all that it takes to build the networks again.
        """
        self._model = model
        reward_fn = self._progress["reward_fn"] = self.own_reward and self.own_reward.fingerprint
        self._folder.open(fingerprint)
        self.dir = self._folder.path
        if ranks.from_first((self.dir / "last.pt").exists):
            self._last = self._read("last.pt", "--run-dir")
            self._progress = self._last.progress
            if self._progress.get("reward_fn") != reward_fn:
                raise InputError(f"--run-dir {self.dir}: the file of --reward-fn has changed. Name a new folder")
            if any(model.get(key) != value for key, value in self._last.model.items() if key != "pretrained"):
                raise InputError(f"--run-dir {self.dir}: it has another vocabulary. Go on with --init and its best.pt")
            self._started -= self._progress["wall"]
            print(f"Resuming after update {self._progress['global_step']:,}")
        self._folder.append_metrics(b"", self._progress["metrics_bytes"])
        print(f"Running on {self.device}{f' in {ranks.count()} processes' * (ranks.count() > 1)}, in {self.dir}")

    def steps(self, phase: str, batches: Batches, **stateful: Any) -> Iterator[int]:
        """The phase's remaining steps, each seeded. Networks and optimisers in `stateful` are saved and restored."""
        progress, args = self._progress, self._args
        began = time.monotonic() - progress["seconds"].setdefault(phase, 0.0)
        if resumed := self._last if progress["phase"] == phase else None:
            resumed.restore(**stateful)
        if phase in progress["done"] or not batches.updates:
            return
        if not resumed:
            progress.update(phase=phase, step=0, stale=0, history=[])
        self._last, self._speed = None, (time.monotonic(), progress["tokens"])
        self._bar = tqdm(desc=phase, total=batches.updates, initial=progress["step"], disable=self.rank > 0 or None)
        with _deferred_signals() as caught, self._bar:
            for step in range(progress["step"], batches.updates):
                torch.manual_seed(stable_hash(args.seed, phase, step, self.rank))
                progress.update(step=step + 1, global_step=progress["global_step"] + 1)
                last = step + 1 == batches.updates
                self.validation_due = last or (step + 1) % (args.eval_every or batches.per_epoch) == 0
                yield step
                self._bar.update()
                progress["seconds"][phase] = time.monotonic() - began
                out_of_patience = args.patience and progress["stale"] >= args.patience
                if last or out_of_patience:
                    progress["done"].append(phase)
                stop = ranks.highest(caught[0] if caught else 0)  # all stop after the same update
                if self.validation_due or stop or not step:
                    self._reconcile(stateful)
                if self.validation_due or stop:
                    progress["wall"] = time.monotonic() - self._started
                    self._checkpoint("last.pt", stateful, progress).save()
                if stop:
                    tqdm.write(f"Stopped and saved. To resume, repeat the command with --run-dir {self.dir}")
                    sys.exit(128 + stop)
                if out_of_patience:
                    tqdm.write(f"{phase}: stopping early, after {args.patience} validations without a new best")
                    break

    def _reconcile(self, stateful: dict[str, Any]) -> None:
        """What the first rank saves must stand for all."""
        if ranks.count() > 1:
            weights = (p for x in stateful.values() if isinstance(x, nn.Module) for p in x.parameters())
            ours = sum(p.detach().nan_to_num().double().sum().item() for p in weights)
            if ranks.highest(int(ranks.from_first(lambda: ours) != ours)):
                raise InputError(
                    "the processes' weights differ. Call ranks.average_gradients before every optimiser step"
                )
            self._progress["pending"] = list(map(_over_ranks, self._progress["pending"]))

    def log(self, values: dict[str, Tensor | float]) -> None:
        """Record one update. `values` must have `tokens`, the number of tokens that it learned from."""
        self._progress["pending"].append({k: v.detach() if isinstance(v, Tensor) else v for k, v in values.items()})
        if len(self._progress["pending"]) == _LOG_EVERY or self.validation_due:
            pending, self._progress["pending"] = self._progress["pending"], []
            latest = pending[-1]  # rows saved by an earlier release may lack a name
            sums = _over_ranks({name: sum(row.get(name, latest[name]) for row in pending) for name in values})
            self._progress["tokens"] += round(sums.pop("tokens") * ranks.count())
            self._require_finite([name for name, value in sums.items() if not math.isfinite(value)])
            (then, before), self._speed = self._speed, (time.monotonic(), self._progress["tokens"])
            speed = (self._speed[1] - before) / max(self._speed[0] - then, 1e-9)
            means = {name: value / len(pending) for name, value in sums.items()}
            self._watch_advantages(means)
            self._write(means | {"charts/tokens": self._speed[1], "charts/SPS": round(speed)})
            self._bar.set_postfix({name.split("/")[-1]: means[name] for name in list(means)[:2]}, refresh=False)

    def _watch_advantages(self, means: dict[str, float]) -> None:
        flat = min(means.get("charts/abs_advantage", 1), means.get("charts/reward_std", 1)) < 1e-6
        self._flat_rows = self._flat_rows + 1 if flat else 0
        if self._flat_rows == _FLAT_ROWS:
            tqdm.write(
                f"Warning: up to update {self._progress['global_step']:,}, {_FLAT_ROWS} logged rows in a row had only "
                "advantages of zero, so the reward teaches nothing. Check that it tells an input's samples apart"
            )

    def validate_start(
        self, evaluate: Callable[[], Evaluation], checkpoint: str = "best", /, **networks: nn.Module
    ) -> None:
        """Let the generator compete for a checkpoint as it stands, unless it did before this run was resumed."""
        if checkpoint not in self._progress["best"]:
            self._last = None
            self._progress.update(phase="xe", step=0)
            evaluation = evaluate()
            if self.own_reward and checkpoint == "best":
                evaluation = dataclasses.replace(
                    evaluation, criteria=evaluation.criteria or {"best": evaluation.scores["reward"]}
                )
            self.validate(evaluation, **networks)

    def validate(self, evaluation: Evaluation, **networks: nn.Module) -> None:
        """Record a validation, and save the `networks` that earned it if it is the best so far.

        Without a generator among them, the first score decides, and they go to a file named after the phase.
        If the evaluation has `criteria`, they decide instead, and the first is the one that patience counts.
        """
        progress, phase = self._progress, self._progress["phase"]
        scores, criteria = ranks.from_first(lambda: (evaluation.scores, evaluation.criteria))  # so all decide alike
        metric, best = (self._metric, "best") if "generator" in networks else (next(iter(scores)), phase)
        self._require_finite([f"validation's {name}" for name, score in scores.items() if math.isnan(score)])
        if self.own_reward and phase == "xe":  # a reward may well prefer untrained babble
            criteria = criteria or {"xe": scores[self._xe_metric]}
        criteria = criteria or dict.fromkeys([best, *["xe"] * (phase == "xe")], scores[metric])
        records = {name: score for name, score in criteria.items() if score > progress["best"].get(name, -math.inf)}
        improved = next(iter(criteria)) in records
        keep = self._args.keep_checkpoints and (phase != "xe" or "xe" in criteria)  # not xe.pt's second showing
        for name in [*records, *[f"step_{progress['global_step']}"] * keep]:
            self._checkpoint(f"{name}.pt", networks, {"global_step": progress["global_step"], "valid": scores}).save()
        progress["best"] |= records
        progress.update(stale=0 if improved else progress["stale"] + 1, history=[*self.history, scores])
        prefix = "valid" if best == "best" else f"valid_{phase}"
        self._write({f"{prefix}/{name}": value for name, value in scores.items()}, evaluation.samples)
        line = f"{phase} {progress['step']:>6}: valid {evaluation.label(metric)} {scores[metric]:7.3f}{' *'[improved]}"
        tqdm.write("  ".join([line, *(sample["output"] for sample in evaluation.samples[:1])]))

    @property
    def history(self) -> list[dict[str, float]]:
        """The scores of this phase's validations so far."""
        return self._progress["history"]

    def rewarded(self, evaluation: Evaluation, examples: list[Example]) -> Evaluation:
        """The evaluation, with the `reward` of --reward-fn if there is one."""
        return self.own_reward.add_to(evaluation, examples) if self.own_reward else evaluation

    def load(self, name: str, **networks: nn.Module) -> None:
        """Put the weights of one of the folder's checkpoints into `networks`."""
        self._read(name).restore(**networks)

    def attach(self, *names: str, **networks: nn.Module) -> None:
        """Add networks that were trained after the generator to those of the named checkpoints that lack them."""
        for saved in map(self._read, names):
            saved.states = {key: network.state_dict() for key, network in networks.items()} | saved.states
            saved.save()

    def write_page(self, name: str, page: str) -> None:
        """Put an HTML page into the folder, and send it to wandb."""
        write_text(self.dir / f"{name}.html", page)
        if self._tracker:
            self._tracker.log_page(name, page)

    def finish(self, before: dict[str, Evaluation], after: dict[str, Evaluation]) -> None:
        """Write the test predictions and the results, and print the closing table. The arguments go by split."""
        write_jsonl(self.dir / "predictions.jsonl", after["test"].predictions)
        write_jsonl(self.dir / "before_rl.jsonl", before["test"].predictions)
        seconds = self._progress["seconds"]
        results: dict[str, Any] = {
            "format": FORMAT,
            "script": self._script,
            "seed": self._args.seed,
            "metric": self._metric,
        }
        for stage, evaluations in (("before_rl", before), ("after_rl", after)):
            results[stage] = {split: evaluation.scores for split, evaluation in evaluations.items()}
        if self._tracker:
            self._tracker.finish({stage: results[stage] for stage in ("before_rl", "after_rl")})
        results["seconds"] = seconds | {"other": time.monotonic() - self._started - sum(seconds.values())}
        write_json(self.dir / "results.json", results)
        self._folder.close()
        print(closing_table(before, after))
        print(f"\n{sum(results['seconds'].values()):.0f} s in all. The weights and predictions are in {self.dir}")

    def _read(self, name: str, role: str = "checkpoint") -> Checkpoint:
        path = self.dir / name
        return Checkpoint(path, *ranks.from_first(lambda: [*vars(Checkpoint.load(path, role)).values()][1:]))

    def _checkpoint(self, name: str, stateful: dict[str, Any], progress: dict[str, Any]) -> Checkpoint:
        weights = (p for x in stateful.values() if isinstance(x, nn.Module) for p in x.parameters())
        self._require_finite([] if all(p.isfinite().all() for p in weights) else ["a weight"])
        return Checkpoint(self.dir / name, self._model, {key: x.state_dict() for key, x in stateful.items()}, progress)

    def _require_finite(self, culprits: list[str]) -> None:
        if culprits:
            raise FloatingPointError(
                f"{culprits[0]} is not finite at update {self._progress['global_step']}; a lower rate may help. "
                f"The last good checkpoints are in {self.dir}"
            )

    def _write(self, values: dict[str, float], samples: list[dict[str, str]] | None = None) -> None:
        row = {"phase": self._progress["phase"], "global_step": self._progress["global_step"]}
        row |= {"seconds": round(time.monotonic() - self._started, 2)} | values
        line = json.dumps(row | ({"samples": samples} if samples else {})).encode() + b"\n"
        self._folder.append_metrics(line, self._progress["metrics_bytes"])
        self._progress["metrics_bytes"] += len(line)
        if self._tracker:
            self._tracker.log(row, samples)
