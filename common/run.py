"""The bookkeeping of a run: its folder, its updates, its log, and saving and resuming.

The script decides everything else. The names of phases, checkpoints and scores mean nothing here.
"""

import dataclasses
import inspect
import linecache
import math
import sys
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from common import errors, interrupts, ranks, run_folder
from common.checkpoint import FORMAT, Checkpoint, load_last, load_task_checkpoint
from common.cli import checked_copy
from common.data.batches import Phase, Step, stable_hash
from common.errors import InputError
from common.evaluation import Evaluation
from common.files import read_json, write_json, write_predictions, write_text
from common.log import Logger, require_finite
from common.progress import progress
from common.report import Report, Results
from common.rewards import OwnReward
from common.run_state import RunState
from common.tracking import Tracker

Args = TypeVar("Args")

_PREDICT_FLAGS = "--predict needs --init CHECKPOINT, and cannot be combined with --data or --track"


def _weights(stateful: dict[str, Any]) -> list[nn.Parameter]:
    return [weight for part in stateful.values() if isinstance(part, nn.Module) for weight in part.parameters()]


class Run(Generic[Args]):
    """A new run, or the stopped run in --run-dir. `data` is the data's path, which names a new folder.

    `args` is a checked copy of the script's flags. In a resumed run, flags that were left out have that run's values.
    `last` is the checkpoint that it resumes from. With `predict_only`, the folder only receives predictions.
    """

    def __init__(self, args: Args, script: str, data: str | None, predict_only: bool = False) -> None:
        errors.warnings.clear()
        interrupts.received.clear()
        ranks.join()
        self.args: Args = checked_copy(args)
        self._record: run_folder.RecordFlags = self.args  # type: ignore[assignment]
        self._script = script
        self._data = data
        self._predict_only = predict_only
        if predict_only and (data or self._record.track):
            raise InputError(_PREDICT_FLAGS)

        self._config = {}
        if self._record.run_dir and not predict_only:
            self._config = run_folder.read_config(self.dir, script)
        self.finished = bool(self._config) and run_folder.holds(self.dir, "results.json")
        if self._config:
            run_folder.restore_flags(self.args, self._config, self.finished)
        if self.finished:
            print(f"{self.dir} holds a finished run, which is left as it is")
            return
        self._given_flags = run_folder.as_json(self.args)

        # The folder keeps a copy of the calling file, or of its cell in a notebook.
        file = inspect.stack(0)[1].filename
        linecache.checkcache(file)
        self._sources = {script: "".join(linecache.getlines(file))}

        self._lock = run_folder.Lock()
        self.last = None
        if self._config:
            self._lock.acquire(self.dir)
            self.last = load_last(self.dir)
        self.state = RunState(**self.last.progress) if self.last else RunState()

        tracker = None
        if self._record.track:
            folder = self.dir  # every rank takes part in naming it
            if not ranks.rank():
                tracker = Tracker(self._record.wandb_entity, self._record.wandb_project_name, folder, self._given_flags)
        self.logger = Logger(self.state, tracker)
        self._init: Checkpoint | None = None
        self._reward_phase: Phase | None = None
        self._saved_validations: dict[str, Evaluation] = {}  # this keeps them in the cache of `cache_by_weights`

    @cached_property
    def dir(self) -> Path:
        return Path(self._record.run_dir or run_folder.new_folder(self._data, self._record.exp_name, self._record.seed))

    @property
    def results(self) -> Results:
        """What the results.json of a finished run holds."""
        return ranks.broadcast(lambda: read_json(self.dir / "results.json"))

    # Before the first update

    def load_init(self, path: str | None, *tasks: str) -> Checkpoint | None:
        """The checkpoint of --init, which must be for one of these tasks.

        The folder keeps a copy of it until the run ends, so a resume works even if the file has changed.
        """
        if not path and self._predict_only:
            raise InputError(_PREDICT_FLAGS)
        if path:
            is_copied = self._config and run_folder.holds(self.dir, "init.pt")
            self._init = load_task_checkpoint(self.dir / "init.pt" if is_copied else Path(path), tasks)
        return self._init

    def watch_reward(self, reward: OwnReward | None, phase: Phase) -> None:
        """Save the source of the user's reward, log its metrics, and update its `trainer_state` during `phase`.

        Once that phase has begun, a resume with a changed reward is refused, as the best scores would not compare.
        """
        if not reward:
            return
        if self.has_begun(phase) and reward.fingerprint != self.state.reward_fn:
            raise InputError(
                f"--run-dir {self.dir}: the code of --reward-fn has changed. "
                f"Go on with --init {self.dir}/best.pt in a new folder"
            )
        self.state.reward_fn = reward.fingerprint
        self._sources[reward.name] = reward.source
        self._reward_phase = phase
        self.logger.reward = reward

    def start(self, description: dict[str, Any], fingerprint: str) -> None:
        """Write config.json. Every checkpoint stores the `description`. The `fingerprint` is a hash of the data."""
        if ranks.broadcast(lambda: fingerprint) != fingerprint:
            raise InputError(f"--data: rank {ranks.rank()} has other data than rank 0. Use the same files everywhere")
        if self.last:
            run_folder.check_resume(self.dir, self._config, fingerprint)
            print(f"Resuming after update {self.state.global_step:,}")
        if not self._config:
            run_folder.read_config(self.dir, self._script)  # another run may have taken the folder since
            self._lock.acquire(self.dir)

        settings = run_folder.as_json(self.args)
        self._description = description | {"settings": settings}
        config = {"script": self._script, "args": settings, "flags": self._given_flags, "data_fingerprint": fingerprint}
        config = run_folder.write_config(self.dir, config, self._sources, self.state.global_step)
        if self._init:
            dataclasses.replace(self._init, path=self.dir / "init.pt").save()
        self.logger.open(self.dir, config)
        print(f"The run's folder is {self.dir}")

    # The updates

    def steps(self, phase: Phase, **stateful: Any) -> Iterator[Step]:
        """The phase's remaining updates. Each is seeded by its number, so a resumed run repeats it exactly.

        The networks and optimisers in `stateful` are saved in last.pt at every validation, and restored on a resume.
        """
        state = self.state
        state.first_steps.setdefault(phase.name, state.global_step)
        began = time.monotonic() - state.seconds.setdefault(phase.name, 0.0)
        if self.last and state.phase == phase.name:
            self.last.restore(**stateful)
            self.last.states = {}  # to free their memory
        if phase.name in state.done or not phase.total:
            return
        if state.phase != phase.name:
            state.begin(phase.name)

        self.logger.restart_clock()
        with interrupts.deferred():
            for number in progress(range(phase.total), phase.name, state.step, self.logger.status):
                step = phase.step(number, self._record.seed)
                torch.manual_seed(stable_hash(*step.seed, number, ranks.rank()))
                state.step += 1
                state.global_step += 1
                if self.logger.reward and phase is self._reward_phase:
                    vars(self.logger.reward.trainer_state).update(global_step=number, max_steps=phase.total)

                yield step

                state.seconds[phase.name] = time.monotonic() - began
                if step.validation_due or state.step % phase.log_every == 0:
                    self.logger.write_updates()
                if state.step == phase.total and phase.name not in state.done:
                    state.done.append(phase.name)
                if step.validation_due or number == 0:
                    ranks.require_equal_weights(_weights(stateful))
                self._save_last(stateful, step.validation_due)
                if phase.name in state.done:
                    break
            self._save_last(stateful, due=False)  # a signal may have come during the last save

    def end_phase(self, reason: str) -> None:
        """Make this update the phase's last. Call it after a validation, when the run is about to be saved."""
        interrupts.print_line(f"{self.state.phase}: stopping early, {reason}")
        self.state.done.append(self.state.phase)

    def has_begun(self, phase: Phase) -> bool:
        """Whether the phase's loop has been reached, in this process or before a resume."""
        return phase.name in self.state.first_steps

    def updates_of(self, phase: Phase) -> range:
        """The updates that the phase has made, numbered from 0 over all phases."""
        names = list(self.state.first_steps)
        bounds = [*self.state.first_steps.values(), self.state.global_step]
        first, end = bounds[names.index(phase.name) :][:2]
        return range(first, min(end, first + phase.total))

    def _save_last(self, stateful: dict[str, Any], due: bool) -> None:
        """Save if it is due, or if any rank has had a signal. All ranks then stop after the same update."""
        signal = ranks.all_reduce_max(interrupts.received[0] if interrupts.received else 0)
        if due or signal:
            self.logger.prepare_to_save()
            self._write("last.pt", stateful, vars(self.state))
        if signal:
            interrupts.print_line(f"Stopped and saved. To resume, run the script with --run-dir {self.dir}")
            self._lock.release()
            sys.exit(128 + signal)

    # The checkpoints

    def _write(self, name: str, stateful: dict[str, Any], progress: dict[str, Any]) -> None:
        is_finite = all(weight.isfinite().all() for weight in _weights(stateful))
        require_finite({"a weight": is_finite}, self.state.global_step, self.dir)
        states = {key: part.state_dict() for key, part in stateful.items()}
        Checkpoint(self.dir / name, self._description, states, progress).save()

    def save(self, name: str, valid: Evaluation, **networks: Any) -> None:
        """Write the networks to that file of the folder, with the scores of their validation."""
        self._write(name, networks, {"global_step": self.state.global_step, "valid": valid.scores})

    def save_if_best(
        self, name: str, score: float, valid: Evaluation, *, ties_win: bool = False, copy_to: str = "", **networks: Any
    ) -> bool:
        """`save`, if the score beats this file's best so far. Returns whether it does.

        With `ties_win`, an equal score is saved too. `copy_to` names a second file that gets the same weights.
        """
        score = ranks.broadcast(lambda: float(score))  # so that all ranks decide alike
        require_finite({f"the score for {name}": not math.isnan(score)}, self.state.global_step, self.dir)
        best = self.state.best.get(Path(name).stem, -math.inf)
        if score > best or (ties_win and score == best):
            for file in filter(None, (name, copy_to)):
                self.save(file, valid, **networks)
            self.state.best[Path(name).stem] = score
            self._saved_validations[name] = valid
        return score > best

    def reset_best(self, name: str, score: float, valid: Evaluation, **networks: Any) -> None:
        """Overwrite the checkpoint, and make `score` the one to beat."""
        self.state.best.pop(Path(name).stem, None)
        self.save_if_best(name, score, valid, ties_win=True, **networks)

    def load(self, name: str, **networks: Any) -> int:
        """Put a checkpoint's weights into the networks. Returns the number of updates after which it was saved."""
        checkpoint = Checkpoint.load(self.dir / name)
        checkpoint.restore(**networks)
        return checkpoint.progress["global_step"]

    def add_to_checkpoint(self, name: str, **networks: Any) -> None:
        """Add more networks to a checkpoint of the folder."""
        checkpoint = Checkpoint.load(self.dir / name)
        checkpoint.states |= {key: network.state_dict() for key, network in networks.items()}
        checkpoint.save()

    # The end

    def finish(self, report: Report, files: dict[str, str] | None = None) -> Results:
        """Write the report's files, any more `files` (name -> text), and finally results.json. Print the report."""
        files = report.files() | (files or {})
        for name, text in files.items():
            write_text(self.dir / name, text)

        results = {"format": FORMAT, "script": self._script, "seed": self._record.seed} | report.results()
        self.logger.close(results, report.best["valid"].scores, files)
        total = self.logger.seconds
        results["seconds"] = self.state.seconds | {"other": total - sum(self.state.seconds.values())}
        write_json(self.dir / "results.json", results)
        (self.dir / "init.pt").unlink(missing_ok=True)
        self._lock.release()
        print(report.text())
        print(f"{total:.0f} s in all. The weights and predictions are in {self.dir}")
        return self.results

    def save_predictions(self, files: dict[str, str], source: str) -> None:
        """For --predict, which has read the file or folder `source`. The `files` are texts by name."""
        folder = self.dir
        ranks.broadcast(lambda: write_predictions(folder, files, source))
