"""What the four tasks do alike: build a generator, write with it, evaluate it, --predict and `load`."""

import importlib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from common import ranks
from common.checkpoint import Checkpoint
from common.cli import fill_in
from common.data.batches import Columns, Example, Split, Tensors, row_of
from common.decoding import beam_search
from common.errors import InputError
from common.files import write_predictions
from common.metrics.text_stats import text_stats
from common.models.generator import Generator, frozen
from common.padding import END, PAD
from common.report import Evaluation, Stages, one_line
from common.rewards import Reward
from common.scoring import teacher_force

if TYPE_CHECKING:
    from common.run import Run


# These flags come with a checkpoint.
DECODING_FLAGS = ("max_length", "eval_beam_size", "mask_repeats", "message_length", "max_messages", "passage_length")
_MODULES = {
    "captioning": "captions.task",
    "text to text": "pairs.task",
    "photos to text": "pairs.photos",
    "questions": "questions.task",
    "codraw": "codraw.task",
}
_SHOWN = 5  # examples that every evaluation shows


class Task:
    """The generator that a `description` gives, with the weights of `init`. Each task's task.py has a subclass.

    A task's loader then adds the data. Without data, it can only `generate` and `predict`.
    """

    train: Any
    held_out: dict[str, Any]  # valid, test, and any others
    fingerprint: str  # a hash of the data
    reward: Reward | None = None  # evaluations report it too
    constant_metric: str | None = None  # the score in which the model should beat one fixed output
    options: ClassVar[dict[str, Any]] = {}  # the flags that it reads to generate, with their defaults

    def __init__(
        self,
        args: Any,
        description: dict[str, Any],
        init: Checkpoint | None,
        device: torch.device,
        generator_class: Any,
    ) -> None:
        fill_in(args, **self.options)
        fill_in(args, eval_beam_size=1, mask_repeats=False, dropout=0.0, bf16=False, compile=False)
        self.args = args
        self.description = description
        self.init = init
        self.device = device
        self.model: Any = self.build(generator_class)
        self.networks: dict[str, nn.Module] = {"generator": self.model}  # what its checkpoints hold

        # Another class than the one that the weights were trained in may well have their shapes.
        self.is_trained = "pretrained" in description
        self.at_once = 32 if self.is_trained else 250  # outputs that are decoded together
        if init and "generator" in init.states:
            trained_in = init.model.get("generator_class", "Generator")
            if trained_in not in [base.__name__ for base in type(self.model).__mro__]:
                raise InputError(
                    f"{init.path}: its generator is a {trained_in}. Use the script that defines that class, "
                    f"or load(..., generator_class={trained_in})"
                )
            init.restore(generator=self.model)
            self.is_trained = True
        if not type(self.model).__module__.startswith("common."):
            description["generator_class"] = type(self.model).__name__
        self.model.to(device).set_speed(args.bf16, args.compile)

    def build(self, generator_class: Any) -> Generator:
        raise NotImplementedError

    def add_data(self, run: "Run", splits: dict[str, Any], make_split: Callable[[str, Any], Split]) -> None:
        """`make_split` takes a split's name and its examples, as far as --eval-limit."""
        args = self.args
        sizes = [f"{name} {len(examples):,}" for name, examples in splits.items()]
        print(f"Examples: {', '.join(sizes)}")
        self.train = make_split("train", splits["train"])
        self.held_out = {}
        for name, examples in splits.items():
            if name != "train":
                self.held_out[name] = make_split(name, examples[: args.eval_limit])
        self.reward = run.own_reward
        if "pretrained" in self.description:  # so that the micro-batch bounds its memory in evaluation too
            self.at_once = (args.micro_batch_size or args.batch_size) * args.samples

    def helper(self, name: str, network: nn.Module) -> Any:
        """Another network of the run, on the device, and with the weights that `init` holds under that name."""
        if self.init and name in self.init.states:
            self.init.restore(**{name: network})
        return network.to(self.device).eval()

    def write(self, split: Split, beam_size: int, scored: bool = False, mask_repeats: bool = False) -> Columns:
        """Each example's best `text` and its `tokens`. If `scored`, also its rewards and its references' `log_prob`."""
        mask_repeats = mask_repeats or self.args.mask_repeats

        def write_batch(batch: Any) -> dict[str, Any]:
            memory = self.model.encode(batch.inputs)
            beam = beam_search(self.model, memory, beam_size, self.args.max_length, mask_repeats)
            best = beam[:, :1]
            columns = {"text": batch.texts(best), "tokens": best[:, 0]}
            if scored:
                columns |= self.score_batch(batch, memory, best)
            return columns

        with frozen(self.model):
            return split.measure(self.at_once // beam_size, write_batch)

    def score_batch(self, batch: Any, memory: Tensors, tokens: Tensor) -> Tensors:
        log_prob, is_predicted = teacher_force(self.model, memory, batch.targets, forbid=False).log_prob_and_accuracy()
        rewards = self.reward(batch, tokens) if self.reward else {}
        return {
            "log_prob": log_prob.sum((1, 2)),
            "predicted": is_predicted.sum((1, 2)),
            "targets": (batch.targets != PAD).sum((1, 2)),
            **{name: values[:, 0] for name, values in rewards.items()},
        }

    def evaluate(self, name: str, beam_size: int = 0) -> Evaluation:
        """The scores of the held-out split of that name."""
        split = self.held_out[name]
        each = self.write(split, beam_size or self.args.eval_beam_size, scored=True)
        tokens = each.pop("tokens")
        targets = sum(each.pop("targets"))
        fit = {
            "xe_loss": -sum(each.pop("log_prob")) / targets,
            "token_accuracy": sum(each.pop("predicted")) / targets,
        }
        evaluation = self.score(split, each, tokens, fit)
        evaluation.scores |= text_stats(each["text"])
        evaluation.scores["truncated"] = fmean(END not in row for row in tokens)
        return evaluation

    def score(self, split: Any, each: Columns, tokens: list[list[int]], fit: dict[str, float]) -> Evaluation:
        """Add the task's own scores to `each` example's, and make the `evaluation`. `fit` is that to the references."""
        raise NotImplementedError

    def evaluation(self, split: Split, each: Columns, scores: dict[str, float], **variants: str) -> Evaluation:
        """`each` has the predictions' fields. The means of those that are floats join the `scores`."""
        means = {}
        for name, values in each.items():
            numbers = [value for value in values if isinstance(value, float) and not math.isnan(value)]
            if numbers:
                means[name] = fmean(numbers)
        predictions = [{"id": example["id"]} | row_of(each, n) for n, example in enumerate(split.examples)]

        samples = []
        for n in range(0, len(split), math.ceil(len(split) / _SHOWN)):
            source, reference = self.shown(split.examples[n])
            sample = {"id": predictions[n]["id"], "input": source, "output": each["text"][n], "reference": reference}
            samples.append({name: one_line(str(text).replace("\n", " | ")) for name, text in sample.items()})
        return Evaluation(means | scores, predictions, samples, variants)

    def shown(self, example: Example) -> tuple[str, str]:
        """Its input and a reference, for a person."""
        raise NotImplementedError

    def evaluate_all(self, beam_size: int = 0) -> dict[str, Evaluation]:
        return {name: self.evaluate(name, beam_size) for name in self.held_out}

    def closing_files(self, stages: Stages) -> dict[str, str]:
        """More files for the run's folder, as their texts by name."""
        return {}

    def export(self, folder: Path) -> None:
        self.model.export(folder, self.args.eval_beam_size, self.args.max_length, self.args.mask_repeats)

    def generate(self, inputs: Iterable[Any]) -> list[str]:
        """A text for each input, which is a photo, a string, a record or a scene, according to the task."""
        if isinstance(inputs, str | os.PathLike | Mapping) or not isinstance(inputs, Iterable):
            raise InputError("generate takes a list of inputs. Put a single one in brackets")
        inputs = list(inputs)
        return self.texts_for(inputs) if inputs else []

    def texts_for(self, inputs: list[Any]) -> list[str]:
        raise NotImplementedError

    def predicted_files(self) -> dict[str, str]:
        """What --predict writes, as the files' texts by name."""
        raise NotImplementedError


def _task_of(checkpoint: Checkpoint, args: Any, device: torch.device, generator_class: Any) -> Task:
    module = _MODULES.get(checkpoint.model.get("task", ""))
    if not module or "generator" not in checkpoint.states:
        raise InputError(f"{checkpoint.path}: it holds no generator. Name a run's best.pt")
    task_class = importlib.import_module(f"common.{module}").TASK
    return task_class(args, checkpoint.model, checkpoint, device, generator_class)


def predict(run: "Run", generator_class: Any = None) -> None:
    """--predict: write an output for each of its inputs, with the generator of --init."""
    assert run.init
    files = _task_of(run.init, run.args, run.device, generator_class).predicted_files()
    folder = run.dir
    ranks.broadcast(lambda: write_predictions(folder, files, str(run.args.predict)))


def load(
    path: str | os.PathLike[str], device: str | torch.device | None = None, generator_class: Any = None, **options: Any
) -> Task:
    """A checkpoint's generator, on a GPU if there is one. It decodes as its run did, unless `options` say otherwise.

    They are `beam_size`, and flags such as `max_length` and `image_encoder`.
    """
    checkpoint = Checkpoint.load(Path(path))
    for name, value in options.items():
        if name not in (*DECODING_FLAGS, "beam_size", "image_encoder", "fields"):
            raise InputError(f"load: there is no option {name}")
        is_count = name not in ("mask_repeats", "image_encoder", "fields") and value is not None
        if is_count and (not isinstance(value, int) or value < 1):
            raise InputError(f"load: {name} must be a whole number above 0, not {value!r}")

    args = SimpleNamespace(**options)
    fill_in(args, eval_beam_size=options.get("beam_size"))
    for name in (*DECODING_FLAGS, "image_encoder"):
        fill_in(args, **{name: checkpoint.model["settings"].get(name)})
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    task = _task_of(checkpoint, args, torch.device(device), generator_class)
    task.model.eval()
    return task
