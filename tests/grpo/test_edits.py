"""The edits of docs/changing_grpo.md, applied to a copy of the script."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from common.prompts.scoring import MicroBatch
from examples import grpo

from helpers import ROOT, metrics, read_jsonl, same, train, weights
from small_runs import without


def blocks(heading, language):
    section = (ROOT / "docs/changing_grpo.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def edited_script(heading):
    text = Path(grpo.__file__).read_text()
    [diff] = blocks(heading, "diff")
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        assert text.count(old) == 1, old
        text = text.replace(old, "".join(line[1:] for line in lines if line[0] != "-"))
    return text


@pytest.fixture
def copy_with(monkeypatch):
    def make(heading):
        Path("my_grpo.py").write_text(edited_script(heading))
        spec = importlib.util.spec_from_file_location("my_grpo", Path("my_grpo.py").absolute())
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "my_grpo", module)
        spec.loader.exec_module(module)
        return module

    return make


def test_dapo_learns_only_from_groups_with_spread_and_penalises_the_last_fifth(flags, copy_with):
    def reward(texts, examples):
        """For the prompts that are chats, all outputs earn the same."""
        pairs = zip(texts, examples, strict=True)
        return {
            "own": [0 if "src_messages" in example else sum(map(text.count, "abcdefgh")) for text, example in pairs]
        }

    train(copy_with("DAPO"), flags, reward_fn=reward, ppo_epochs=2, max_length=10, batch_size=2, rl_steps=6)
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))
    rollouts = read_jsonl(Path("run/rollouts.jsonl"))
    assert all(row["id"] % 2 for row in rollouts)  # the texts
    assert all(row["reward"] == pytest.approx(row["reward_own"] - 1, abs=1e-5) for row in rollouts if row["truncated"])
    assert {round(row["reward_own"] - row["reward"], 3) for row in rollouts} <= {0, 0.5, 1}
    assert any(row.get("losses/clipfrac") for row in metrics("run"))


def test_dapo_clips_higher_and_averages_over_tokens(flags, copy_with, monkeypatch):
    mine = copy_with("DAPO")
    ratio = torch.tensor([0.7, 0.9, 1.25, 1.3])
    monkeypatch.setattr(mine, "score", lambda *_: (ratio.log(), None))
    part = MicroBatch([], None, torch.tensor([0, 0, 1, 1]), torch.zeros(4), old_log_prob=torch.zeros(4))
    loss, _ = mine.rl_loss(mine.Args(), None, None, None, part, torch.tensor([-1.0, 1.0]))
    assert loss.tolist() == pytest.approx([0.8, 0.9, -1.25, -1.28])

    # If each token's loss is one weight, the gradient of their mean is 1. With the KL, every sample is scored.
    def one_weight(args, model, pre_rl_model, decoding, part, advantages):
        weight = next(weight for weight in model.parameters() if weight.requires_grad)
        return weight[0, 0].expand(len(part.tokens)), {}

    monkeypatch.setattr(mine, "rl_loss", one_weight)
    train(mine, flags, rl_steps=1, kl_coef=0.1)
    assert metrics("run")[1]["charts/grad_norm"] == pytest.approx(1)


def test_a_tools_reply_is_in_the_exchange_and_not_in_the_loss(flags, copy_with, monkeypatch):
    heading = "Several turns, with a tool"
    Path("lookup.py").write_text(blocks(heading, "python")[0])
    runpy.run_path("lookup.py", run_name="__main__")
    mine = copy_with(heading)
    example = {"name": "Tom", "city": "Oslo"}
    assert "Oslo" in mine.directory("lookup(Tom)", example) and "Oslo" not in mine.directory("lookup(Ann)", example)

    monkeypatch.setattr(mine, "directory", lambda message, example: "ask again")
    scored = []
    score = mine.score
    monkeypatch.setattr(mine, "score", lambda *given: scored.append(given) or score(*given))
    options = {"data": "lookup", "reward_fn": "lookup.py:reward", "eval_limit": 3, "rl_steps": 1, "kl_coef": 0.1}
    results = train(mine, flags | options, batch_size=2)
    assert {"reward_call", "reward_success"} <= results["after_rl"]["test"].keys()
    for name in ("rollouts", "predictions"):
        assert all(
            "<turn>user:ask again<turn>assistant:" in row["text"] for row in read_jsonl(Path(f"run/{name}.jsonl"))
        )

    for _, part, decoding in scored:
        samples = [one for row in part.rows for one in row]
        assert part.tokens.tolist() == [
            i for one in samples for i, counts in zip(one.ids, one.mask, strict=True) if counts
        ]
        for one in samples:
            given = decoding.subwords.as_read([i for i, counts in zip(one.ids, one.mask, strict=True) if not counts])
            assert given.removeprefix("</turn>") == "<turn>user:ask again</turn><turn>assistant:"
            assert "</turn></turn>" not in decoding.subwords.as_read(one.ids[: one.mask.index(False) + 1])
    assert scored and metrics("run")[1]["charts/sampler_scorer_gap"] < 1e-5


def test_activation_checkpointing_changes_nothing_but_the_memory(flags, copy_with):
    flags = without(flags, "run_dir") | {"rl_steps": 2, "kl_coef": 0.1}
    train(grpo, flags, run_dir="original")
    train(copy_with("Activation checkpointing"), flags, run_dir="run")
    torch.testing.assert_close(weights("run/last.pt"), weights("original/last.pt"))
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))
