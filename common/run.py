"""One run: its flags, device and folder, saving and resuming. The loops, and what picks checkpoints, are a script's."""

import copy
import dataclasses
import inspect
import linecache
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import nn

from common import errors, ranks, run_folder
from common.checkpoint import FORMAT, Checkpoint
from common.cli import check_args, flag
from common.data.batches import Step, stable_hash, updates_per_epoch
from common.errors import InputError
from common.files import json_lines, parse_json_lines, read_json, read_text, write_json, write_text, writing
from common.log import Logger, Tracker, is_part, mean_over_ranks
from common.migration import is_older
from common.report import Evaluation, Results, Stages, cautions, closing_report, one_line
from common.rewards import OwnReward
from common.task import DECODING_FLAGS, Task

_UNTRAINED = -1e30  # the score of untrained weights, which any trained ones beat
_SECONDS_BETWEEN_LINES = 30
_FLAT_UPDATES = 20  # so many updates in which no input's samples differ in reward bring a warning


def _weights(stateful: dict[str, Any]) -> list[nn.Parameter]:
    return [weight for part in stateful.values() if isinstance(part, nn.Module) for weight in part.parameters()]


class Run:
    """`args` is a checked copy of the script's. If --run-dir holds a run, flags that were left out have its values."""

    def __init__(self, args: Any, script: str, *task_names: str) -> None:
        self._started = time.monotonic()
        self._script = script
        errors.warnings.clear()
        ranks.join()

        # The flags. From Python, one that has its default value counts as left out.
        self.args = args = copy.copy(args)
        typed = vars(args).pop("typed", set())
        check_args(args)
        self._given = {name for name in typed if getattr(args, name, None) is not None}
        for field in dataclasses.fields(args):
            if getattr(args, field.name) != field.default:
                self._given.add(field.name)
        self._predicts = bool(getattr(args, "predict", None))
        if self._predicts and (not args.init or args.data or args.track):
            raise InputError("--predict needs --init, a trained model, and goes without --data and --track")
        self._config = self._read_config()
        self.finished = bool(self._config) and self._holds("results.json")
        if self._config:
            run_folder.take_up_flags(args, self._given, self._config, self.finished)
            check_args(args)
        self._flags = run_folder.as_json(args)
        if self.finished:
            print(f"{self.dir} holds a finished run, which is left as it is")
            return

        # The code that runs: the caller's file, or its cell in a notebook, and the reward.
        file = inspect.stack(0)[1].filename
        linecache.checkcache(file)
        self._sources = {script: "".join(linecache.getlines(file))}
        self.own_reward = None
        if getattr(args, "reward_fn", None):
            self.own_reward = OwnReward(args.reward_fn)
            self._sources[self.own_reward.name] = self.own_reward.source

        self.device = ranks.choose_device(args.cuda, args.torch_deterministic)
        torch.manual_seed(stable_hash(args.seed))
        self._tracker = None
        if args.track and self.dir and not ranks.rank():  # every rank takes part in naming the folder
            self._tracker = Tracker(args, self.dir, self._flags)
        self._read_checkpoints(task_names)
        self.logger = Logger()
        self._step: Step | None = None
        self._stages: Stages = {}
        self._signals: list[int] = []

    @cached_property
    def dir(self) -> Path:
        return Path(self.args.run_dir or ranks.broadcast(lambda: run_folder.new_folder(self.args)))

    def _holds(self, name: str) -> bool:
        return ranks.broadcast((self.dir / name).exists)

    def _read_config(self) -> run_folder.Config:
        if self._predicts or not self.args.run_dir:
            return {}
        return ranks.broadcast(partial(run_folder.read_config, self.dir, self._script))

    def _read_checkpoints(self, task_names: tuple[str, ...]) -> None:
        """Set `init`, which is the checkpoint of --init, and `resumed`, the description of a stopped run's networks.

        `earlier` is the description that a task must keep to: that one, or else the one of --init.
        """
        self._last = None  # last.pt, until its phase has taken it up
        if self._config:
            ranks.broadcast(partial(self._lock, self.dir))
            if self._holds("last.pt"):
                self._last = Checkpoint.load(self.dir / "last.pt", "--run-dir")
        self.resumed = self._last.model if self._last else None

        # The folder keeps a copy of --init until the run ends, since the file itself may change.
        self.init = None
        if self.args.init:
            is_copied = self._config and self._holds("init.pt")
            self.init = Checkpoint.load(self.dir / "init.pt" if is_copied else Path(self.args.init), "--init")
            its_task = self.init.model.get("task")
            if its_task not in task_names:
                raise InputError(f"--init {self.args.init}: its model is for {its_task}, not for {task_names[0]}")
        self.earlier = self.resumed or (self.init.model if self.init else {})

        # A checkpoint decodes as its run did, but for the flags that are given.
        for name, value in self.earlier.get("settings", {}).items():
            if name in DECODING_FLAGS and name not in self._given:
                setattr(self.args, name, value)

    def inherit(self, settings: dict[str, Any]) -> None:
        """Take these flags from --init. One that is given must agree."""
        for name, value in settings.items():
            if name in self._given and getattr(self.args, name) != value:
                given = f"{flag(name)} {getattr(self.args, name)}"
                raise InputError(f"{given}: the model of --init has {value}. Leave the flag out")
            setattr(self.args, name, value)
        if settings:
            print(f"From --init: {', '.join(f'{name} {value}' for name, value in settings.items())}")

    def _lock(self, folder: Path) -> None:
        """The system frees the folder when the process ends, however that comes. A process may resume its own run."""
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file_lock = filelock.FileLock(folder.resolve() / ".lock", thread_local=False, is_singleton=True)
            try:
                self._file_lock.acquire(blocking=False)
            except filelock.Timeout as error:
                raise InputError(f"--run-dir {self.dir}: another process is using it. Name a new folder") from error
            except NotImplementedError:
                print(f"Warning: {self.dir} cannot be locked, so start no second process on it")

    def open(self, task: Task, metric: str) -> None:
        """Start the folder, or take up what it holds. `metric` names the headline score, unless --reward-fn does."""
        self._task = task
        self.metric = "reward" if self.own_reward else metric
        self._description = task.description | {"settings": run_folder.as_json(self.args)}
        self._progress: dict[str, Any] = {
            "phase": "xe",
            "step": 0,  # updates of this phase
            "done": [],  # the phases that have ended
            "global_step": 0,  # updates of all phases
            "tokens": 0,
            "best": {},  # the best score so far, by the checkpoint's name
            "stale": 0,  # validations since the last best
            "history": [],  # the scores of this phase's validations
            "pending": [],  # logged values that are not in metrics.jsonl yet
            "seconds": {},  # by phase
            "wall": 0.0,
        }
        if ranks.broadcast(lambda: task.fingerprint) != task.fingerprint:
            raise InputError(f"--data: rank {ranks.rank()} reads other data than rank 0. Give every machine the same")
        if not self._config:
            self._read_config()  # another run may have come since
            ranks.broadcast(partial(self._lock, self.dir))
        if self._last:
            self._resume(self._last)
        self._progress["reward_fn"] = self.own_reward and self.own_reward.fingerprint
        self.logger.pending = self._progress["pending"]

        folder = self.dir
        config = {
            "format": FORMAT,
            "script": self._script,
            "args": self._description["settings"],
            "flags": self._flags,
            "data_fingerprint": task.fingerprint,
            "ranks": ranks.count(),
            "cwd": os.getcwd(),
            **run_folder.record_code(folder, self._sources, self._progress["global_step"]),
        }
        write_json(folder / "config.json", config)
        if not ranks.rank():  # another rank would take a file that the first is just writing
            for file in folder.glob(".*.partial"):  # left by a kill while saving
                file.unlink(missing_ok=True)
        if self.init:
            dataclasses.replace(self.init, path=folder / "init.pt").save()
        if self._tracker:
            self._tracker.record(config, folder)
        print(f"Running on {self.device}, in {folder}")

    def _resume(self, last: Checkpoint) -> None:
        self._progress = progress = last.progress
        refusal = None
        if self._config["data_fingerprint"] != self._task.fingerprint:
            refusal = "the data has changed since that run began. Name a new folder"
        if self._config.get("ranks", 1) != ranks.count():
            refusal = f"that run has {self._config.get('ranks', 1)} processes, not {ranks.count()}. Start as many"
        if self.own_reward and self.own_reward.fingerprint != progress.get("reward_fn") and self.rl_has_begun:
            refusal = f"the code of --reward-fn has changed. Go on with --init {self.dir}/best.pt in a new folder"
        if refusal:
            raise InputError(f"--run-dir {self.dir}: {refusal}")

        # Earlier releases picked pairs' models by corpus BLEU.
        if is_older(last.model) and "source" in last.model and "mrr" not in self.metric:
            for name in progress["best"].keys() & {"xe", "best"}:
                scores = Checkpoint.load(self.dir / f"{name}.pt").progress["valid"]
                if progress["best"][name] == scores.get("bleu"):
                    progress["best"][name] = scores["sentence_bleu"]
        self._started -= progress["wall"]
        print(f"Resuming after update {progress['global_step']:,}")

    @property
    def rl_has_begun(self) -> bool:
        return "rl" in (self._progress["phase"], *self._progress["done"])

    # The updates

    def steps(
        self, phase: str, examples: int, epochs: float, updates: int | None = None, batch_size: int = 0, **stateful: Any
    ) -> Iterator[Step]:
        """The phase's remaining updates, each seeded. It lasts so many `epochs`, or else exactly so many `updates`.

        The networks and optimisers in `stateful` are saved in last.pt, and restored when the run resumes.
        """
        progress = self._progress
        per_epoch = updates_per_epoch(examples, batch_size or self.args.batch_size)
        if updates is None:
            updates = max(round(epochs * per_epoch), 1) if epochs else 0
        began = time.monotonic() - progress["seconds"].setdefault(phase, 0.0)
        resumed = self._last if progress["phase"] == phase else None
        if resumed:
            resumed.restore(**stateful)
        if phase in progress["done"] or not updates:
            return
        if not resumed:
            progress.update(phase=phase, step=0, stale=0, history=[], flat=0)
        self._last = None

        # On small data an epoch is a few updates, and a long phase would do little but validate.
        eval_every = self.args.eval_every or max(per_epoch, min(25, updates // 20))
        log_every = min(max(updates // 30, 1), 10)
        self._row_time = time.monotonic()
        self._line_time = -math.inf
        with self._deferred_signals():
            while phase not in progress["done"]:
                number = progress["step"]
                torch.manual_seed(stable_hash(self.args.seed, phase, number, ranks.rank()))
                progress["step"] += 1
                progress["global_step"] += 1
                is_last = number + 1 == updates
                validates = is_last or (number + 1) % eval_every == 0
                if self.own_reward and phase == "rl":
                    vars(self.own_reward.trainer_state).update(global_step=number, max_steps=updates)
                self._step = Step(number, updates, per_epoch, examples, (self.args.seed, phase), validates)

                yield self._step

                progress["seconds"][phase] = time.monotonic() - began
                if validates or (number + 1) % log_every == 0:
                    self._write_updates()
                if is_last:
                    progress["done"].append(phase)
                elif 0 < self.args.patience <= progress["stale"]:
                    self.end_phase(f"after {self.args.patience} validations without a new best")
                if validates or number == 0:
                    self._check_ranks_agree(stateful)
                self._save_last(stateful, validates)
            self._save_last(stateful, due=False)  # a signal may have come during the last save
        self._step = None

    def end_phase(self, reason: str) -> None:
        """Make this update the phase's last. Call it after a validation, when the run is about to be saved."""
        self._say(f"{self._progress['phase']}: stopping early, {reason}")
        self._progress["done"].append(self._progress["phase"])

    @contextmanager
    def _deferred_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM take effect once the update is done and saved. A second Ctrl-C acts at once."""

        def catch(number: int, _: object) -> None:
            if number == signal.SIGINT and number in self._signals:
                raise KeyboardInterrupt
            self._signals.append(number)

        previous = {}
        if threading.current_thread() is threading.main_thread():
            previous = {number: signal.signal(number, catch) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _check_ranks_agree(self, stateful: dict[str, Any]) -> None:
        if ranks.count() > 1:
            ours = sum(weight.detach().nan_to_num().double().sum().item() for weight in _weights(stateful))
            sums = ranks.distributed_map(lambda _: ours, range(ranks.count()))
            if len(set(sums)) > 1:
                raise InputError("the processes' weights differ. Call ranks.average_gradients before every step")

    def _save_last(self, stateful: dict[str, Any], due: bool) -> None:
        """If it is due, or if any rank has had a signal. All then stop after the same update."""
        stop = ranks.all_reduce_max(self._signals[0] if self._signals else 0)
        if due or stop:
            self.logger.pending[:] = map(mean_over_ranks, self.logger.pending)
            self._progress["wall"] = time.monotonic() - self._started
            self._save("last", stateful, self._progress)
        if stop:
            self._say(f"Stopped and saved. To resume, run the script with --run-dir {self.dir}")
            self._unlock()
            sys.exit(128 + stop)

    def _unlock(self) -> None:
        if not ranks.rank():
            self._file_lock.release(force=True)

    # The log

    def _say(self, line: str) -> None:
        """A closed pipe, as `tee` leaves on Ctrl-C, must not keep the run from saving."""
        try:
            print(line, flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self._signals.append(13)  # SIGPIPE

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        """Add rows to NAME.jsonl. What it has beyond the length in last.pt is of updates that are now done again."""
        length = self._progress.get(f"{name}_bytes", 0)
        data = json_lines(rows).encode(errors="backslashreplace")
        self._progress[f"{name}_bytes"] = length + len(data)
        path = self.dir / f"{name}.jsonl"
        if rows and not ranks.rank():
            with writing(path), path.open("ab") as file:
                file.truncate(min(file.tell(), length))
                file.write(data)

    def _write_row(self, values: dict[str, Any], samples: list[dict[str, str]]) -> None:
        when = {name: self._progress[name] for name in ("phase", "global_step")}
        row = when | {"seconds": round(time.monotonic() - self._started, 2)} | values
        rollouts = self.logger.take_rollouts()
        self._append("metrics", [row | {"samples": samples} if samples else row])
        self._append("rollouts", [when | rollout for rollout in rollouts])
        if self._tracker:
            self._tracker.log(row, samples=samples, rollouts=rollouts)

    def _write_updates(self) -> None:
        """Make a row of the updates since the last one, and now and then print it."""
        if not self.logger.pending or not self._step:
            return
        progress = self._progress
        row = self.logger.take_means()
        row = {name: value for name, value in row.items() if math.isfinite(value) or not is_part(name)}
        self._require_finite([name for name, value in row.items() if not math.isfinite(value)])
        now = time.monotonic()
        tokens = round(row.pop("tokens"))
        progress["tokens"] += tokens
        row |= {"charts/tokens": progress["tokens"], "charts/SPS": round(tokens / max(now - self._row_time, 1e-9))}
        self._row_time = now
        self._write_row(row, [])

        # `flat` is the last update at which some input's samples differed in reward.
        if row.get("charts/groups_without_spread") != 1 or getattr(self.args, "samples", None) == 1:
            progress["flat"] = progress["step"]
        if progress["step"] - progress.get("flat", 0) >= _FLAT_UPDATES and not progress.get("warned_flat"):
            progress["warned_flat"] = True
            self._say(f"Warning: the run is learning nothing. For {_FLAT_UPDATES} updates, samples had equal rewards")
        if now - self._line_time >= _SECONDS_BETWEEN_LINES:
            self._line_time = now
            self._print_progress(row, self._step.total)

    def _print_progress(self, row: dict[str, float], total: int) -> None:
        phase = self._progress["phase"]
        step = self._progress["step"]
        losses = [name for name in row if name.startswith("losses/")]
        names = ("charts/episodic_return", *losses[:1], "charts/learning_rate")
        shown = [f"{name.partition('/')[2]} {row[name]:.3g}" for name in names if name in row]
        pace = self._progress["seconds"][phase] / step
        left = timedelta(seconds=round(pace * (total - step)))
        self._say(f"{phase} {step:>6}/{total}: {', '.join(shown)}; {left} left")

    def _require_finite(self, culprits: list[str]) -> None:
        if culprits:
            raise FloatingPointError(
                f"{culprits[0]} is not finite at update {self._progress['global_step']}. "
                f"The last good checkpoints are in {self.dir}"
            )

    # The checkpoints

    def _save(self, name: str, stateful: dict[str, Any], progress: dict[str, Any]) -> None:
        self._require_finite(["a weight" for weight in _weights(stateful) if not weight.isfinite().all()])
        states = {key: part.state_dict() for key, part in stateful.items()}
        Checkpoint(self.dir / f"{name}.pt", self._description, states, progress).save()

    def _save_best(self, names: list[str], networks: dict[str, nn.Module], scores: dict[str, float]) -> None:
        for name in names:
            self._save(name, networks, {"global_step": self._progress["global_step"], "valid": scores})
        if self._tracker and "best" in names:
            self._tracker.best = scores

    def load(self, name: str, **networks: nn.Module) -> None:
        """Put the weights of one of the folder's checkpoints into `networks`."""
        Checkpoint.load(self.dir / name).restore(**networks)

    def attach(self, name: str, **networks: nn.Module) -> None:
        """Add networks that were trained after the generator to one of the folder's checkpoints."""
        saved = Checkpoint.load(self.dir / name)
        saved.states |= {key: network.state_dict() for key, network in networks.items()}
        saved.save()

    @property
    def is_new(self) -> bool:
        """Whether the generator has yet to be validated."""
        return "xe" not in self._progress["best"]

    @property
    def history(self) -> list[dict[str, float]]:
        """The scores of this phase's validations so far."""
        return self._progress["history"]

    def validate(self, evaluation: Evaluation, keep_best: dict[str, float], **networks: nn.Module) -> None:
        """Record a validation, and save NAME.pt for each score in `keep_best` that is a new best.

        It holds the `networks`, or else the task's. The first score is the one that --patience counts.
        Before the supervised phase, the generator competes as it stands, unless it is untrained.
        """
        progress = self._progress
        self._write_updates()
        if not self._step:
            self._last = None
            progress.update(phase="xe", step=0)
            if not self._task.is_trained:
                keep_best = dict.fromkeys(keep_best, _UNTRAINED)
        phase = progress["phase"]
        scores, keep_best = ranks.broadcast(lambda: (evaluation.scores, keep_best))  # so that all ranks decide alike
        self._require_finite([f"validation's {name}" for name, score in scores.items() if math.isnan(score)])

        # Of equal scores the later one wins, as it has learned for longer. But RL must beat where it began.
        bests = {name: progress["best"].get(name, -math.inf) for name in keep_best}
        new_bests = {name: score for name, score in keep_best.items() if score > bests[name]}
        names = [name for name, score in keep_best.items() if score >= bests[name]]
        if phase == "rl":
            names = list(new_bests)
        if "xe" in names:
            names.append("best")
        if self.args.keep_checkpoints:
            names.append(f"step_{progress['global_step']}")
        self._save_best(names, networks or self._task.networks, scores)
        improved = next(iter(keep_best)) in new_bests
        progress["best"] |= new_bests
        progress["stale"] = 0 if improved else progress["stale"] + 1
        progress["history"].append(scores)

        prefix = f"valid_{phase}" if networks else "valid"
        self._write_row({f"{prefix}/{name}": score for name, score in scores.items()}, evaluation.samples)
        metric = next(iter(scores)) if networks else self.metric
        outputs = [one_line(sample["output"])[:200] for sample in evaluation.samples[:1]]
        mark = "*" if improved else " "
        self._say("  ".join([f"{phase} {progress['step']:>6}: valid {metric} {scores[metric]:7.3f}{mark}", *outputs]))

    # Before RL, and after it

    def evaluate_start(self) -> dict[str, Evaluation]:
        """Load xe.pt, and evaluate it on every held-out split. Beam search on it is what RL has to beat."""
        self.load("xe.pt", generator=self._task.model.eval())
        self._stages["before_rl"] = self._task.evaluate_all()
        if getattr(self.args, "control_beam_size", 0) > self.args.eval_beam_size:
            self._stages["control"] = self._task.evaluate_all(self.args.control_beam_size)
        return self._stages["before_rl"]

    def start_from(self, **scores: float) -> None:
        """RL's checkpoints of these names start as the model before RL, whose scores they have to beat."""
        if not self.rl_has_begun:
            self._progress["best"] |= ranks.broadcast(lambda: scores)
            self._save_best(list(scores), self._task.networks, self._stages["before_rl"]["valid"].scores)

    def evaluate_best(self) -> dict[str, Evaluation]:
        """Evaluate RL's last policy on every held-out split. Then load best.pt, and evaluate that."""
        progress = self._progress
        best = Checkpoint.load(self.dir / "best.pt")
        after = None
        if progress["phase"] == "rl" or not self.rl_has_begun:  # a run that resumes in a later phase has these scores
            after = self._task.evaluate_all()
            progress["final"] = {split: dict(evaluation.scores) for split, evaluation in after.items()}
        best.restore(generator=self._task.model)
        self._best_step = best.progress["global_step"]
        if not after or self._best_step < progress["global_step"]:
            after = self._task.evaluate_all()
        self._stages["after_rl"] = after
        return after

    def finish(self) -> Results:
        """Write the test predictions and the results, and print the closing table."""
        stages = self._stages
        if "after_rl" not in stages:
            self.evaluate_best()
        results: Results = {"format": FORMAT, "script": self._script, "seed": self.args.seed, "metric": self.metric}
        for stage, evaluations in stages.items():
            results[stage] = {split: evaluation.scores for split, evaluation in evaluations.items()}
            name = "predictions" if stage == "after_rl" else stage
            write_text(self.dir / f"{name}.jsonl", json_lines(evaluations["test"].predictions))
        if "final" in self._progress:
            results["final"] = self._progress["final"]
        results |= ranks.broadcast(self._rl_steps)

        for name, text in self._task.closing_files(stages).items():
            write_text(self.dir / name, text)
            if self._tracker and name.endswith(".html"):
                self._tracker.run.log({name.removesuffix(".html"): self._tracker.wandb.Html(text, inject=False)})
        self._task.export(self.dir / "model")
        results["warnings"] = errors.warnings + cautions(results, self._task.constant_metric)
        if self._tracker:
            self._tracker.best = stages["after_rl"]["valid"].scores
            self._tracker.log({})
            self._tracker.run.summary.update(results)
            self._tracker.run.finish()

        seconds = self._progress["seconds"]
        total = time.monotonic() - self._started
        results["seconds"] = seconds | {"other": total - sum(seconds.values())}
        write_json(self.dir / "results.json", results)
        (self.dir / "init.pt").unlink(missing_ok=True)
        self._unlock()
        print(closing_report(stages, results))
        print(f"{total:.0f} s in all. The weights and predictions are in {self.dir}")
        return self.results

    def _rl_steps(self) -> Results:
        """How many RL updates ran, and when best.pt was saved: in updates of all phases, and of RL alone."""
        path = self.dir / "metrics.jsonl"
        rows = [row for _, row in parse_json_lines(read_text(path), path)]
        in_rl = [row["global_step"] for row in rows if row["phase"] == "rl"]
        if not in_rl:
            return {"rl_updates": 0, "best_step": self._best_step, "best_rl_step": 0}
        start = max(row["global_step"] for row in rows if row["global_step"] < in_rl[0])
        best_rl_step = max(0, self._best_step - start)
        return {"rl_updates": in_rl[-1] - start, "best_step": self._best_step, "best_rl_step": best_rl_step}

    @property
    def results(self) -> Results:
        """What the results.json of a finished run holds."""
        return ranks.broadcast(lambda: read_json(self.dir / "results.json"))
