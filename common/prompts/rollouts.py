"""Rewards samples, and logs them."""

from collections.abc import Callable

import torch
from torch import Tensor

from common.data.batches import Columns, Example, Tensors
from common.log import Logger
from common.metrics.cider import TextCiderD
from common.prompts.data import PromptData
from common.prompts.examples import require_references
from common.prompts.samples import Decoding, Sample
from common.rewards import OwnReward, summed

# N texts, with their examples and their ids -> `reward` and its parts, each [N]. `OwnReward.score` is one.
TextReward = Callable[[list[str], list[Example], list[list[int]]], Tensors]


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
    means = {}
    for name in logs[0]:
        values = torch.cat([log[name] for log in logs])
        means[name] = values.float().mean()
    return means
