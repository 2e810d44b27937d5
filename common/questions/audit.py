"""A check for reward hacking before RL: do degenerate questions earn more reward than real ones?"""

from dataclasses import dataclass, replace

import torch

from common import ranks
from common.data.batches import Tensors
from common.errors import warn
from common.padding import PAD
from common.questions.data import Split
from common.questions.negatives import with_false_questions
from common.rewards import Reward

_KINDS = ("mismatched", "shuffled", "repeated", "copied", "cloze")
_BATCH_SIZE = 64
_ENOUGH_EXAMPLES = 256  # of a larger split, the audit takes evenly spaced examples, at least this many


@dataclass
class Audit:
    means: dict[str, dict[str, float]]  # for "gold", the real questions, and for each false kind: each score's mean
    warnings: list[str]


def audit(reward: Reward, split: Split) -> Audit:
    """Print the mean reward of real and of false questions. Warn of a false kind that wins by two standard errors."""
    stride = max(1, len(split) // _ENOUGH_EXAMPLES)
    indices = torch.arange(0, len(split), stride).split(_BATCH_SIZE)

    def score_batch(number: int) -> Tensors:
        batch = split.batch(indices[number].tolist())
        questions = with_false_questions(batch, split, _KINDS, seed=number)
        missing = questions[..., :1] == PAD  # the real question replaces a false one that could not be made
        questions = torch.where(missing, questions[:, :1], questions)
        rewards = reward(replace(batch, takes_word_ids=True), questions)
        return {name: values.cpu().double() for name, values in rewards.items()}

    parts = ranks.distributed_map(score_batch, range(len(indices)), "Auditing the reward")
    scores = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}  # each [N, 1 + kinds]

    print("\nReward audit: the mean scores of real questions (gold) and of false ones. Gold should be highest.")
    print(" " * 10 + "".join(f"{name:>15}" for name in scores))
    means = {}
    warnings = []
    for column, kind in enumerate(("gold", *_KINDS)):
        means[kind] = {name: values[:, column].nanmean().item() for name, values in scores.items()}
        print(f"{kind:10}" + "".join(f"{mean:15.3f}" for mean in means[kind].values()))

        gains = scores["reward"][:, column] - scores["reward"][:, 0]
        standard_error = gains.std(correction=0) / len(gains) ** 0.5
        if gains.mean() > 1e-6 + 2 * standard_error:
            warnings.append(f"{kind} questions beat the real ones on reward")
    for warning in warnings:
        warn(f"{warning}, which RL may exploit")
    return Audit(means, warnings)
