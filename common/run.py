"""One run: its device, saving and resuming. The loops, and the rule that picks checkpoints, stay in the scripts."""

import dataclasses
import inspect
import linecache
import math
import sys
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from common import errors, migration, process, ranks
from common.checkpoint import Checkpoint
from common.cli import given_flags
from common.data.splits import Batches, Example, stable_hash
from common.errors import InputError
from common.files import parse_json, parse_json_lines, read_text, write_json, write_jsonl, write_text
from common.own_reward import OwnReward
from common.report import Evaluation, cautions, closing_table, verdict
from common.run_config import as_json
from common.run_folder import FORMAT, FolderFlags, RunFolder
from common.run_log import RunLog, mean_over_ranks
from common.tracking import Tracker, TrackingFlags

Results = dict[str, Any]  # what results.json holds
UNTRAINED = -1e30  # the score of untrained weights in `keep_best`, which any trained ones beat

_Args = TypeVar("_Args", bound=Any)
_DECODING_FLAGS = ("max_length", "eval_beam_size", "mask_repeats", "message_length", "max_messages", "passage_length")
_SIGPIPE = 13
_SHOWN_CHARACTERS = 200  # of the sample in a validation's line


class _RunFlags(FolderFlags, TrackingFlags, Protocol):
    init: str | None
    cuda: bool
    torch_deterministic: bool
    track: bool
    keep_checkpoints: bool
    eval_every: int | None
    patience: int


def _new_progress() -> dict[str, Any]:
    """How far a run has come. It is saved in last.pt."""
    return {
        "phase": "xe",
        "step": 0,  # updates of this phase
        "done": [],  # the phases that have ended
        "global_step": 0,  # updates of all phases
        "tokens": 0,
        "best": {},  # the best score so far, by the checkpoint's name
        "stale": 0,  # validations since the last best
        "history": [],  # the scores of this phase's validations
        "pending": [],  # logged values that are not in metrics.jsonl yet
        "metrics_bytes": 0,
        "seconds": {},  # by phase
        "wall": 0.0,
    }


def _weights(stateful: dict[str, Any]) -> list[nn.Parameter]:
    networks = [part for part in stateful.values() if isinstance(part, nn.Module)]
    return [weight for network in networks for weight in network.parameters()]


def _agrees(saved: Any, today: Any) -> bool:
    """Whether a model's description is the saved one. It may have entries that are newer than the checkpoint."""
    if isinstance(saved, dict) and isinstance(today, dict):
        keys = saved.keys() - {"pretrained", "settings", "splits"}
        return all(_agrees(saved[key], today.get(key)) for key in keys)
    return saved == today


def _one_short_line(text: str) -> str:
    """A sample as it is printed. It may have thousands of words or many lines; metrics.jsonl keeps it whole."""
    line = " ".join(text.splitlines())
    if len(line) > _SHOWN_CHARACTERS:
        return line[:_SHOWN_CHARACTERS] + "..."
    return line


class Run:
    """`args` is a script's `Args`, and `metric` names its headline score.

    With --reward-fn, `own_reward` is that function, and the headline is its mean.
    """

    def __init__(self, args: _RunFlags, script: str, metric: str) -> None:
        self._started = time.monotonic()
        errors.warnings.clear()
        self._args = args
        self._script = script
        self.device = ranks.join(args.cuda)
        self.rank = ranks.rank()

        # The code that runs: the caller's file, or its cell in a notebook, and the reward.
        file = inspect.stack(0)[1].filename
        linecache.checkcache(file)
        self._sources = {"script": (script, "".join(linecache.getlines(file)))}
        self.own_reward = None
        self._metric = metric
        reward_fn = getattr(args, "reward_fn", None)  # not every script has it
        if reward_fn:
            self.own_reward = OwnReward(reward_fn)
            self._sources["reward"] = (self.own_reward.name, self.own_reward.source)
            self._metric = "reward"

        process.configure(self.device, args.torch_deterministic)
        torch.manual_seed(stable_hash(args.seed))

        flags = as_json(vars(args))
        self._folder = RunFolder(args, script, flags)
        self.dir = self._folder.path
        self.finished = self._folder.finished
        self._tracker = None
        if self.finished:
            print(f"{self.dir} holds a finished run, which is left as it is")
        elif args.track and not self.rank:
            self._tracker = Tracker(args, self.dir.name, flags)

        self._init: Checkpoint | None = None
        self._last: Checkpoint | None = None  # last.pt, until its phase has taken it up
        self._progress = _new_progress()
        self._in_phase = False
        self.validation_due = False

    def _holds(self, name: str) -> bool:
        return ranks.from_first((self.dir / name).exists)

    def load_init(self, task: str) -> Checkpoint | None:
        """The checkpoint of --init. The folder keeps a copy until the run ends, since the file itself may change."""
        if not self._args.init:
            return None
        if self._holds("init.pt") and not self._args.predict:
            return self._read("init.pt", "--init")
        self._init = Checkpoint.load(Path(self._args.init), "--init", task)
        return self._init

    def decoding_as_stored(self, args: _Args, init: Checkpoint | None) -> _Args:
        """A copy of `args` that decodes as the resumed run or else `init` does, but for the flags that are given."""
        description = self.stored_model or (init.model if init else {})
        stored = description.get("settings", {})
        left_open = vars(args).keys() - given_flags(args).keys()
        settings = {name: stored[name] for name in _DECODING_FLAGS if name in stored and name in left_open}
        return dataclasses.replace(args, **settings)

    @cached_property
    def stored_model(self) -> dict[str, Any] | None:
        """The model's description in last.pt, if this run is resumed. It can be read before `open`."""
        if not self._holds("last.pt"):
            return None
        return self._read("last.pt", "--run-dir").model

    def open(self, model: dict[str, Any], fingerprint: str, args: object = None) -> None:
        """Start the folder, or take up what it holds.

        `model` goes into every checkpoint: all that it takes to build the networks again.
        `args` are the script's with every default filled in, for the record.
        """
        settings = as_json(vars(args or self._args))
        self._model = model | {"settings": settings}
        self._folder.open(fingerprint)
        self.dir = self._folder.path
        if self._holds("last.pt"):
            self._resume(model)
        if self._init:
            dataclasses.replace(self._init, path=self.dir / "init.pt").save()
        self._progress["reward_fn"] = self.own_reward and self.own_reward.fingerprint

        self._folder.record(settings, self._sources, self._progress["global_step"])
        self._folder.append_metrics(b"", self._progress["metrics_bytes"])
        self._log = RunLog(self._folder, self._tracker, self._progress, self._started)
        if self._tracker:
            self._tracker.record(self._folder.config, self.dir)
        processes = f" in {ranks.count()} processes" if ranks.count() > 1 else ""
        print(f"Running on {self.device}{processes}, in {self.dir}")

    def _resume(self, model: dict[str, Any]) -> None:
        self._last = self._read("last.pt", "--run-dir")
        self._progress = self._last.progress
        reward_changed = self.own_reward and self.own_reward.fingerprint != self._progress.get("reward_fn")
        if reward_changed and self.has_checkpoint("best"):  # until then, the reward has chosen and taught nothing
            raise InputError(
                f"--run-dir {self.dir}: the code of --reward-fn has changed, and the run's scores are the old one's. "
                f"To go on with it, repeat the command with --init {self.dir / 'best.pt'} and a new --run-dir"
            )
        if not _agrees(self._last.model, model):
            raise InputError(f"--run-dir {self.dir}: it has another vocabulary. Go on with --init and its best.pt")
        if migration.is_older(self._last.model):
            best = self._progress["best"]
            for name in best.keys() & {"xe", "best"}:
                best[name] = migration.best_score(best[name], self._read(f"{name}.pt").progress["valid"])
        self._started -= self._progress["wall"]
        print(f"Resuming after update {self._progress['global_step']:,}")

    def steps(self, phase: str, batches: Batches, **stateful: Any) -> Iterator[int]:
        """The phase's remaining steps, each seeded. Networks and optimisers in `stateful` are saved and restored."""
        progress = self._progress
        began = time.monotonic() - progress["seconds"].setdefault(phase, 0.0)
        resumed = self._last if progress["phase"] == phase else None
        if resumed:
            resumed.restore(**stateful)
        if phase in progress["done"] or not batches.updates:
            return
        if not resumed:
            progress.update(phase=phase, step=0, stale=0, history=[])
        self._last = None

        # On small data an epoch is a few updates, and a long phase would do little but validate.
        interval = self._args.eval_every or max(batches.per_epoch, min(25, batches.updates // 20))

        signals: list[int] = []
        self._in_phase = True
        with process.deferred_signals(signals), self._log.begin_phase(batches.updates) as bar:
            while phase not in progress["done"]:
                step = progress["step"]
                torch.manual_seed(stable_hash(self._args.seed, phase, step, self.rank))
                progress["step"] += 1
                progress["global_step"] += 1
                last = progress["step"] >= batches.updates
                self.validation_due = last or progress["step"] % interval == 0

                yield step

                bar.update()
                progress["seconds"][phase] = time.monotonic() - began
                if last or self._out_of_patience():
                    progress["done"].append(phase)
                stop = self._stop_signal(signals)
                if self.validation_due or stop or step == 0:
                    self._reconcile(stateful)
                if self.validation_due or stop:
                    progress["wall"] = time.monotonic() - self._started
                    self._checkpoint("last.pt", stateful, progress).save()
                self._exit_on(stop)
        self._in_phase = False
        self._exit_on(self._stop_signal(signals))  # it may have come during the last save

    def end_phase(self, reason: str) -> None:
        """Make this update the phase's last. Call it after a validation, when the run is about to be saved."""
        self._log.say(f"{self._progress['phase']}: stopping early, {reason}")
        self._progress["done"].append(self._progress["phase"])

    def _out_of_patience(self) -> bool:
        patience = self._args.patience
        if not patience or self._progress["stale"] < patience:
            return False
        self._log.say(f"{self._progress['phase']}: stopping early, after {patience} validations without a new best")
        return True

    def _stop_signal(self, signals: list[int]) -> int:
        """The signal that any rank has had, or 0. So all stop after the same update."""
        if self._log.reader_gone:
            signals.append(_SIGPIPE)
        return ranks.highest(signals[0] if signals else 0)

    def _exit_on(self, signal: int) -> None:
        if signal:
            self._log.say(f"Stopped and saved. To resume, run the script with --run-dir {self.dir}")
            self._folder.close()
            sys.exit(128 + signal)

    def _reconcile(self, stateful: dict[str, Any]) -> None:
        """What the first rank saves must stand for all."""
        if ranks.count() == 1:
            return
        ours = sum(weight.detach().nan_to_num().double().sum().item() for weight in _weights(stateful))
        differs = ranks.from_first(lambda: ours) != ours
        if ranks.highest(int(differs)):
            raise InputError("the processes' weights differ. Call ranks.average_gradients before every optimiser step")
        self._progress["pending"] = [mean_over_ranks(values) for values in self._progress["pending"]]

    def log(self, values: dict[str, Tensor | float]) -> None:
        """Record one update. `values` must have `tokens`, the number of tokens that it learned from."""
        if self.own_reward:
            values = values | self.own_reward.take_part_means()
        row = self._log.add_update(values, flush=self.validation_due)
        if row:
            self._require_finite([name for name, value in row.items() if not math.isfinite(value)])
            self._log.write_updates(row)

    def has_checkpoint(self, name: str) -> bool:
        """Whether a validation has competed for the checkpoint of this name, such as "best"."""
        return name in self._progress["best"]

    def validate(self, evaluation: Evaluation, keep_best: dict[str, float], **networks: nn.Module) -> None:
        """Record a validation, and save the `networks` as NAME.pt for each score in `keep_best` that is a new best.

        The first of those scores is the one that --patience counts.
        Between phases, the generator competes as it stands, and that is logged as step 0 of the supervised phase.
        """
        progress = self._progress
        if not self._in_phase:
            self._last = None
            progress.update(phase="xe", step=0)
        phase = progress["phase"]
        is_generator = "generator" in networks
        scores, criteria = ranks.from_first(lambda: (evaluation.scores, keep_best))  # so that all ranks decide alike
        self._require_finite([f"validation's {name}" for name, score in scores.items() if math.isnan(score)])

        # Save. Of equal scores the later one wins, as it has learned for longer. But RL must beat where it began.
        bests = {name: progress["best"].get(name, -math.inf) for name in criteria}
        new_bests = {name: score for name, score in criteria.items() if score > bests[name]}
        ties = [name for name, score in criteria.items() if score == bests[name] and phase != "rl"]
        files = [*new_bests, *ties]
        is_reloaded = phase == "xe" and "xe" not in criteria  # these weights are those of xe.pt, not of this step
        if self._args.keep_checkpoints and not is_reloaded:
            files.append(f"step_{progress['global_step']}")
        for name in files:
            self._checkpoint(f"{name}.pt", networks, {"global_step": progress["global_step"], "valid": scores}).save()

        improved = next(iter(criteria)) in new_bests
        progress["best"] |= new_bests
        progress["stale"] = 0 if improved else progress["stale"] + 1
        progress["history"] = [*self.history, scores]

        # Report.
        prefix = "valid" if is_generator else f"valid_{phase}"
        self._log.write({f"{prefix}/{name}": value for name, value in scores.items()}, evaluation.samples)
        if self._tracker and "best" in files:
            self._tracker.set_best(scores)
        metric = self._metric if is_generator else next(iter(scores))
        mark = "*" if improved else " "
        line = f"{phase} {progress['step']:>6}: valid {evaluation.label(metric)} {scores[metric]:7.3f}{mark}"
        trained = self._log.latest
        if "charts/episodic_return" in trained and "charts/episodic_length" in trained:
            line += f" (train reward {trained['charts/episodic_return']:.3g}, "
            line += f"length {trained['charts/episodic_length']:.1f})"
        if evaluation.samples:
            line += "  " + _one_short_line(evaluation.samples[0]["output"])
        self._log.say(line)

    @property
    def phase(self) -> str:
        """The latest phase that the run has entered, also before it was resumed."""
        return self._progress["phase"]

    @property
    def history(self) -> list[dict[str, float]]:
        """The scores of this phase's validations so far."""
        return self._progress["history"]

    def rewarded(self, evaluation: Evaluation, examples: list[Example]) -> Evaluation:
        """The evaluation, with the `reward` of --reward-fn if there is one."""
        return self.own_reward.add_to(evaluation, examples) if self.own_reward else evaluation

    def save(self, name: str, **networks: nn.Module) -> None:
        """Write the networks to a checkpoint in the folder."""
        self._checkpoint(name, networks, {"global_step": self._progress["global_step"]}).save()

    def load(self, name: str, **networks: nn.Module) -> None:
        """Put the weights of one of the folder's checkpoints into `networks`."""
        self._read(name).restore(**networks)

    def attach(self, *names: str, **networks: nn.Module) -> None:
        """Add networks that were trained after the generator to those of the named checkpoints that lack them."""
        for name in names:
            saved = self._read(name)
            saved.states = {key: network.state_dict() for key, network in networks.items()} | saved.states
            saved.save()

    def write_page(self, name: str, page: str) -> None:
        """Put an HTML page into the folder, and send it to wandb."""
        write_text(self.dir / f"{name}.html", page)
        if self._tracker:
            self._tracker.log_page(name, page)

    def finish(
        self,
        before: dict[str, Evaluation],
        after: dict[str, Evaluation],
        final: dict[str, Evaluation] | None = None,
        control: dict[str, Evaluation] | None = None,
    ) -> Results:
        """Write the test predictions and the results, and print the closing table.

        The evaluations go by split: `before` are those of xe.pt, `after` of best.pt, and `final` of RL's last policy.
        The `control` is xe.pt with beam search.
        """
        write_jsonl(self.dir / "predictions.jsonl", after["test"].predictions)
        write_jsonl(self.dir / "before_rl.jsonl", before["test"].predictions)
        if control:
            write_jsonl(self.dir / "control.jsonl", control["test"].predictions)

        results: Results = {"format": FORMAT, "script": self._script, "seed": self._args.seed, "metric": self._metric}
        outcome: Results = {}
        stages = {"before_rl": before, "control": control, "after_rl": after, "final": final}
        for stage, evaluations in stages.items():
            if evaluations:
                outcome[stage] = {split: evaluation.scores for split, evaluation in evaluations.items()}
        outcome |= ranks.from_first(self._best_step)
        results |= outcome
        results["warnings"] = errors.warnings + cautions(results)
        if self._tracker:
            self._tracker.set_best(after["valid"].scores)
            self._tracker.finish(outcome)

        seconds = self._progress["seconds"]
        total = time.monotonic() - self._started
        results["seconds"] = seconds | {"other": total - sum(seconds.values())}
        write_json(self.dir / "results.json", results)
        (self.dir / "init.pt").unlink(missing_ok=True)
        self._folder.close()
        print(closing_table(before, after, control))
        print(f"\n{verdict(results)}")
        for warning in results["warnings"]:
            print(f"Warning: {warning}")
        print(f"{total:.0f} s in all. The weights and predictions are in {self.dir}")
        return self.results

    def _best_step(self) -> Results:
        """How many RL updates ran, and when best.pt was saved: in updates of all phases, and of RL alone."""
        path = self.dir / "metrics.jsonl"
        rows = [row for _, row in parse_json_lines(read_text(path), path)]
        rl_steps = [row["global_step"] for row in rows if row["phase"] == "rl"]
        best_step = Checkpoint.load(self.dir / "best.pt").progress["global_step"]
        if not rl_steps:
            return {"rl_updates": 0, "best_step": best_step, "best_rl_step": 0}
        start = max((row["global_step"] for row in rows if row["global_step"] < rl_steps[0]), default=0)
        return {"rl_updates": rl_steps[-1] - start, "best_step": best_step, "best_rl_step": max(0, best_step - start)}

    @property
    def results(self) -> Results:
        """What the results.json of a finished run holds."""
        path = self.dir / "results.json"
        return ranks.from_first(lambda: parse_json(read_text(path), path))

    def _read(self, name: str, role: str = "checkpoint") -> Checkpoint:
        def contents() -> tuple[Any, Any, Any]:
            saved = Checkpoint.load(self.dir / name, role)
            return saved.model, saved.states, saved.progress

        return Checkpoint(self.dir / name, *ranks.from_first(contents))

    def _checkpoint(self, name: str, stateful: dict[str, Any], progress: dict[str, Any]) -> Checkpoint:
        if not all(weight.isfinite().all() for weight in _weights(stateful)):
            self._require_finite(["a weight"])
        states = {key: part.state_dict() for key, part in stateful.items()}
        return Checkpoint(self.dir / name, self._model, states, progress)

    def _require_finite(self, culprits: list[str]) -> None:
        if culprits:
            raise FloatingPointError(
                f"{culprits[0]} is not finite at update {self._progress['global_step']}; a lower rate may help. "
                f"The last good checkpoints are in {self.dir}"
            )
