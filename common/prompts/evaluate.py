"""Evaluates a model's outputs for held-out prompts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import torch

from common import errors, ranks
from common.data.batches import Columns, Example, row_of
from common.data.output_files import coco_results, output_files
from common.data.photos import photo_page
from common.evaluation import Evaluation, make_evaluation
from common.hub import Network
from common.metrics.cider import TextCiderD
from common.models.generator import keep_rng
from common.prompts.encoding import Prompt
from common.prompts.rollouts import TextReward, rewards_of
from common.prompts.samples import Decoding
from common.prompts.sampling import Sampler

_PHOTOS_ON_PAGE = 200  # in a run's captions.html


def batches(prompts: Sequence[Prompt], size: int | None) -> list[Sequence[Prompt]]:
    """Each has up to `size` prompts. Without a size there is one."""
    size = size or len(prompts)
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def in_batches(
    function: Callable[[Sequence[Prompt]], list[Example]], prompts: Sequence[Prompt], size: int, label: str
) -> list[Example]:
    """The rows that `function` gives for batches of up to `size` prompts. The ranks share the work."""
    size = max(1, min(size, math.ceil(len(prompts) / ranks.count())))
    parts = ranks.distributed_map(function, batches(prompts, size), label)
    return [row for part in parts for row in part]


def evaluate_prompts(
    model: Network, sample: Sampler, prompts: Sequence[Prompt], decoding: Decoding, reward: TextReward, batch_size: int
) -> Evaluation:
    """Reward the greedy outputs, of which `batch_size` are written together.

    With references there is also the COCO scorer's CIDEr-D times 100, whose document frequencies are the split's own.
    """
    greedy = replace(decoding, temperature=0.0)

    def rewarded(batch: Sequence[Prompt]) -> list[Example]:
        outputs = sample(model, batch, 1, greedy)
        columns = {name: part.tolist() for name, part in rewards_of(outputs, greedy, reward).items()}
        columns["text"] = [output.text(greedy) for output in outputs]
        columns["truncated"] = [output.is_truncated(greedy) for output in outputs]
        return [row_of(columns, n) for n in range(len(outputs))]

    rows = in_batches(rewarded, prompts, batch_size, "Evaluating")
    examples = [prompt.example.columns for prompt in prompts]
    references = [prompt.example.refs for prompt in prompts]
    columns: Columns = {"id": [example["id"] for example in examples], "text": []}
    for name in {name: None for row in rows for name in row}:
        columns[name] = [row.get(name, math.nan) for row in rows]
    truncated = columns.pop("truncated")
    if all(references):
        columns["cider_d"] = [100 * score for score in TextCiderD(references)(columns["text"], examples)]
    shown = "photo" if decoding.subwords.processor else "src"
    columns[shown] = [example.get(shown) for example in examples]

    warning = f"most outputs have not ended after --max-length {decoding.max_length} tokens, and are cut off there"
    if fmean(truncated) > 0.5 and warning not in errors.warnings:
        errors.warn(warning)
    first_references = [refs[0] if refs else "" for refs in references]
    return make_evaluation(columns, {}, truncated, [example["src"] for example in examples], first_references)


def pass_rates(
    model: Network,
    sample: Sampler,
    prompts: Sequence[Prompt],
    decoding: Decoding,
    reward: TextReward,
    batch_size: int,
    count: int,
    passing_reward: float = 1.0,
) -> dict[str, float]:
    """The mean reward of `count` samples for each prompt, and pass@1 and pass@count (Chen et al., 2021).

    A sample passes if it earns `passing_reward`. With k = 1 and k = count, the paper's unbiased estimate of pass@k is
    the share of samples that pass, and the share of prompts for which any does.
    """

    def rewarded(batch: Sequence[Prompt]) -> list[Example]:
        rewards = rewards_of(sample(model, batch, count, decoding), decoding, reward)["reward"]
        return [{"rewards": group} for group in rewards.view(-1, count).tolist()]

    with keep_rng():  # every evaluation draws the same random numbers, so its scores depend only on the weights
        torch.manual_seed(ranks.rank())
        rows = in_batches(rewarded, prompts, batch_size // count, "Sampling")
    rewards = torch.tensor([row["rewards"] for row in rows])  # [prompts, count]
    passes = rewards >= passing_reward
    return {
        "sampled_reward": rewards.mean().item(),
        "pass@1": passes.double().mean().item(),
        f"pass@{count}": passes.any(1).double().mean().item(),
    }


def photo_files(predictions: list[Example], on_page: int | None = None) -> dict[str, str]:
    """For the predictions that have a photo: the COCO scorer's file, and a page that shows the first `on_page`."""
    rows = [row for row in predictions if row.get("photo")]
    if not rows:
        return {}
    shown = rows[:on_page]
    return coco_results(rows) | {"captions.html": photo_page([row["photo"] for row in shown], shown)}


def prediction_files(evaluations: dict[str, Evaluation]) -> dict[str, str]:
    """Every split's predictions, as texts by file name."""
    files = photo_files(evaluations["test"].predictions, _PHOTOS_ON_PAGE)
    for split, evaluation in evaluations.items():
        name = "predictions" if split == "test" else f"predictions_{split}"
        if evaluation.predictions:
            files |= output_files(name, evaluation.predictions, evaluation.predictions)
    return files
