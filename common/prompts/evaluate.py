"""Rewards, logs and evaluates the outputs for prompts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from common import errors, ranks
from common.data.batches import Columns, Example, Tensors, row_of
from common.data.output_files import output_files
from common.data.photos import photo_page
from common.data.subwords import Subwords
from common.evaluation import Evaluation, make_evaluation
from common.hub import Network
from common.log import Logger
from common.metrics.cider import TextCiderD
from common.models.generator import keep_rng
from common.prompts.data import PromptData
from common.prompts.encoding import Prompt, encode_prompts, show_first
from common.prompts.examples import require_references
from common.prompts.samples import Decoding, Sample
from common.prompts.sampling import Sampler
from common.rewards import OwnReward, summed

# N texts, with their examples and their ids -> `reward` and its parts, each [N]. `OwnReward.score` is one.
TextReward = Callable[[list[str], list[Example], list[list[int]]], Tensors]

_PHOTOS_ON_PAGE = 200  # in a run's captions.html


def encode_splits(
    data: PromptData, subwords: Subwords, max_source_length: int, max_length: int, eval_limit: int | None
) -> tuple[list[Prompt], dict[str, tuple[Prompt, ...]]]:
    """The training prompts, and the first `eval_limit` of every other split by its name. Prints the first prompt."""
    train = encode_prompts(data.train, subwords, max_source_length, max_length, "train")
    held_out: dict[str, tuple[Prompt, ...]] = {}
    for name, examples in {"valid": data.valid, "test": data.test, **data.extra}.items():
        if name == "test" and examples == data.valid:  # data with only a test split is evaluated once
            held_out[name] = held_out["valid"]
        else:
            held_out[name] = tuple(encode_prompts(examples[:eval_limit], subwords, max_source_length, max_length, name))
    show_first((train or held_out["test"])[0])
    return train, held_out


def rewards_of(samples: list[Sample], decoding: Decoding, reward: TextReward) -> Tensors:
    texts = [sample.text(decoding) for sample in samples]
    examples = [{"truncated": sample.is_truncated(decoding)} | sample.example for sample in samples]
    return reward(texts, examples, [sample.ids for sample in samples])


def with_cider_d(weight: float, data: PromptData, own_reward: OwnReward | None) -> TextReward:
    """CIDEr-D plus the user's reward. It counts a text's end as a word, and has the training data's frequencies."""
    purpose = "--cider-weight" if own_reward else "without --reward-fn FILE.py:FUNCTION the reward is CIDEr-D, which"
    for examples in (data.train, data.valid, data.test, *data.extra.values()):
        require_references(examples, purpose)
    cider_d = TextCiderD([example.refs for example in data.train or data.test], end_token=True)

    def reward(texts: list[str], examples: list[Example], ids: list[list[int]]) -> Tensors:
        terms = {"cider_d": weight * torch.tensor(cider_d(texts, examples))}
        if own_reward:
            own = own_reward.score(texts, examples, ids)
            parts = {name.removeprefix("reward_"): part for name, part in own.items() if name != "reward"}
            terms |= parts or {"own": own["reward"]}
        return summed(**terms)

    return reward


def log_samples(
    logger: Logger, samples: list[Sample], decoding: Decoding, rewards: Tensors, advantages: Tensor, group_size: int
) -> None:
    """For B * K samples, in groups of K, with their rewards and their advantages, each [B * K]."""
    advantages = advantages.view(-1, group_size)

    def describe() -> Columns:
        return {
            "id": [sample.example["id"] for sample in samples],
            "input": [sample.example.get("photo") or sample.example["src"] for sample in samples],
            "text": [sample.text(decoding) for sample in samples],
        }

    lengths = torch.tensor([sum(sample.mask) for sample in samples]).view_as(advantages)
    truncated = torch.tensor([sample.is_truncated(decoding) for sample in samples]).view_as(advantages)
    by_group = {name: part.view_as(advantages) for name, part in rewards.items()}
    logger.add_groups(by_group, advantages, lengths, truncated, describe)
    log_prob = sum(sum(sample.log_probs) for sample in samples)
    logger.add({"losses/entropy": -log_prob / lengths.sum()})  # for each token, estimated from the samples


def means_over_tokens(logs: list[Tensors]) -> Tensors:
    """For each name, the mean of all passes' values [M]."""
    return {name: torch.cat([log[name] for log in logs]).float().mean() for name in logs[0]}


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
    model: Network, sample: Sampler, prompts: Sequence[Prompt], decoding: Decoding, reward: TextReward, at_once: int
) -> Evaluation:
    """Reward the greedy outputs, of which `at_once` are written together.

    With references there is also the COCO scorer's CIDEr-D times 100, whose document frequencies are the split's own.
    """
    greedy = replace(decoding, temperature=0.0)

    def rewarded(batch: Sequence[Prompt]) -> list[Example]:
        outputs = sample(model, batch, 1, greedy)
        columns = {name: part.tolist() for name, part in rewards_of(outputs, greedy, reward).items()}
        columns["text"] = [output.text(greedy) for output in outputs]
        columns["truncated"] = [output.is_truncated(greedy) for output in outputs]
        return [row_of(columns, n) for n in range(len(outputs))]

    rows = in_batches(rewarded, prompts, at_once, "Evaluating")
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
    at_once: int,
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
        rows = in_batches(rewarded, prompts, at_once // count, "Sampling")
    rewards = torch.tensor([row["rewards"] for row in rows])  # [prompts, count]
    passes = rewards >= passing_reward
    return {
        "sampled_reward": rewards.mean().item(),
        "pass@1": passes.double().mean().item(),
        f"pass@{count}": passes.any(1).double().mean().item(),
    }


def captions_page(predictions: list[Example]) -> dict[str, str]:
    rows = [row for row in predictions if row["photo"]]
    return {"captions.html": photo_page([row["photo"] for row in rows], rows)}


def prediction_files(evaluations: dict[str, Evaluation]) -> dict[str, str]:
    """Every split's predictions as texts by file name, and for photos a page of the test split's first ones."""
    files = {}
    for split, evaluation in evaluations.items():
        name = "predictions" if split == "test" else f"predictions_{split}"
        files |= output_files(name, evaluation.predictions, evaluation.predictions)
    tested = evaluations["test"].predictions
    return files | (captions_page(tested[:_PHOTOS_ON_PAGE]) if "photo" in tested[0] else {})
