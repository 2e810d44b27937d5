"""Whole runs on prompts: examples/grpo.py, and decoder-only models and LoRA in the scripts."""

import json
import sys
from pathlib import Path

import pytest
import torch

import a2c_seq2seq
from common import load
from common.errors import InputError
from common.log import Logger
from common.models.generator import frozen_copy
from common.models.pretrained import DecoderOnly
from common.padding import PAD, pad_groups
from common.pairs.files import PairReader
from common.rewards import OwnReward
from common.scoring import teacher_force
from examples import format_task, grpo

from helpers import Recorder, assert_same_run, gradient, read_jsonl, same, stop_before, train, weights, write_jsonl
from small_runs import opened, small_run, tiny_hugging_face, without

REWARD = """
def share_of_letter(texts, examples):
    return [sum(map(text.count, example["answer"]["letters"])) / 6 for text, example in zip(texts, examples)]
"""


@pytest.fixture
def flags():
    """Prompts as text and as chats, with a column that only the reward can read."""
    rows = []
    for n in range(20):
        text = f"A  {'b' * n}\n"
        chat = [{"role": "system", "content": "B"}, {"role": "user", "content": text}]
        rows.append({"prompt": chat if n % 2 else text, "answer": {"letters": "abcdefgh"}})
    write_jsonl(Path("prompts.jsonl"), rows)
    Path("reward.py").write_text(REWARD)
    return {
        "data": "prompts.jsonl", "reward_fn": "reward.py:share_of_letter", "model": tiny_hugging_face("llama", "llama"),
        "lora_rank": 2, "max_length": 6, "batch_size": 4, "rl_steps": 4, "eval_every": 2, "lr": 0.03, "run_dir": "run",
        "cuda": False,
    }  # fmt: skip


def texts(folder):
    return [row["text"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]


def test_grpo_raises_the_reward_and_its_checkpoint_writes_the_same(flags):
    results = train(grpo, flags, rl_steps=15, eval_every=15)
    assert results["after_rl"]["test"]["reward"] > results["before_rl"]["test"]["reward"] + 0.3
    prompts = {n: row["prompt"] for n, row in enumerate(read_jsonl(Path("prompts.jsonl")), 1)}
    tested = [prompts[row["id"]] for row in read_jsonl(Path("run/predictions.jsonl"))]
    assert load("run/best.pt", "cpu").generate(tested) == texts("run")
    again = train(grpo, without(flags, "model", "lora_rank"), init="run/best.pt", rl_steps=0, run_dir="again")
    assert again["before_rl"] == results["after_rl"]
    write_jsonl(Path("new.jsonl"), [{"prompt": prompt} for prompt in tested])
    a2c_seq2seq.main(a2c_seq2seq.Args(init="run/best.pt", predict="new.jsonl", run_dir="new"))
    assert texts("new") == texts("run")


def test_the_micro_batch_bounds_the_rows_and_the_slice_bounds_the_logits(flags, monkeypatch):
    sizes = {"step": [], "outputs": []}

    def watch(name, rows_at):
        method = getattr(DecoderOnly, name)

        def watched(model, *arguments):
            sizes[name].append(len(arguments[rows_at]))
            return method(model, *arguments)

        monkeypatch.setattr(DecoderOnly, name, watched)

    watch("step", 2)
    watch("outputs", 1)
    train(grpo, without(flags, "data", "reward_fn"), rl_steps=1, eval_limit=5, samples=2, micro_batch_size=2)
    assert max(sizes["step"]) == 4 and max(sizes["outputs"]) == 4
    results = json.loads(Path("run/results.json").read_text())
    assert results["metric"] == "success" and results["after_rl"]["test"]["success"] == 0


def test_a_killed_lora_run_resumes_to_identical_weights(flags):
    flags |= {"kl_coef": 0.1, "micro_batch_size": 3}
    train(grpo, flags, run_dir="whole")
    stop_before(grpo, flags, "rl", 4)
    grpo.main(grpo.Args(run_dir="run"))
    assert_same_run("run", "whole")
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))


@pytest.mark.parametrize(("baseline", "micro_batch_size"), [("group", None), ("loo", 2)])
def test_grpos_gradient_is_the_headers(flags, baseline, micro_batch_size, monkeypatch):
    options = {"baseline": baseline, "micro_batch_size": micro_batch_size, "kl_coef": 0.3, "max_grad_norm": 1e9}
    args, task = opened(grpo, flags | options | {"samples": 3})
    model = task.model.eval()
    start = frozen_copy(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        torch.nn.init.normal_(weight, std=0.3)
    batch = task.train.batch([0, 1, 2])
    tokens = grpo.sample(model, model.encode(batch.inputs), 3, 6)
    rewards = torch.tensor([[0.0, 1, 2], [1, 1, 1], [4, 0, 2]])

    samples = iter(tokens.split(micro_batch_size or 3))
    given = iter(rewards.split(micro_batch_size or 3))
    monkeypatch.setattr(grpo, "sample", lambda *_, **__: next(samples))
    reward = OwnReward(lambda texts, examples: next(given).flatten())
    logger = Logger()
    optimizer = Recorder(model)
    grpo.rl_update(args, logger, model, start, optimizer, batch, reward)

    advantages = torch.tensor([[-1.0, 0, 1], [0, 0, 0], [1, -1, 0]])
    if baseline == "loo":
        advantages = torch.tensor([[-1.5, 0, 1.5], [0, 0, 0], [3, -3, 0]])
    scored = teacher_force(model, model.encode(batch.inputs), tokens)
    kl = scored.kl(teacher_force(start, start.encode(batch.inputs), tokens))
    loss = (-advantages[..., None] * scored.log_prob() + 0.3 * kl).sum() / 9
    torch.testing.assert_close(optimizer.gradient, gradient(model, loss), atol=1e-3, rtol=1e-3)
    assert logger.take_means()["tokens"] == (tokens != PAD).sum()


def test_only_the_right_word_in_the_right_format_succeeds():
    example = {"format": "json", "answer": "blue", "wrong": "red"}
    outputs = ['{"answer": "Blue"}', '{"answer": "red"}', "It is blue.", '{"answer": "blue red"}', "**blue**", ""]
    assert format_task.reward(outputs, [example] * 6) == [1, 2 / 3, 0, 1 / 3, 0, 0]
    splits = format_task.toy_prompts()
    answers = [{example["answer"] for example in examples} for examples in splits.values()]
    assert len(set.union(*answers)) == sum(map(len, answers))
    assert all(e["answer"] in e["src"] and e["wrong"] in e["src"] for e in splits["test"])


def test_a2c_takes_prompts_without_references(flags):
    seen = []

    def reward(texts, examples):
        seen.extend(examples)
        return [len(text) for text in texts]

    rows = [{"prompt": row["prompt"], "extra": [n]} for n, row in enumerate(read_jsonl(Path("prompts.jsonl")))]
    write_jsonl(Path("prompts.jsonl"), rows)
    flags = without(flags, "max_length") | {"reward_fn": reward, "rl_steps": 1, "embed_width": 4, "critic_width": 4}
    flags |= {"batch_size": 1, "samples": 2, "critic_epochs": 0.01}
    results = train(a2c_seq2seq, flags)
    habits = {"length", "vocabulary", "repetition", "distinct", "dangling", "truncated"}
    assert set(results["after_rl"]["test"]) == {"reward"} | habits
    assert results["seconds"]["xe"] == 0 and results["rl_updates"] == 1
    assert json.loads(Path("run/config.json").read_text())["args"]["max_length"] == 64
    assert all(example["prompt"] == rows[example["extra"][0]]["prompt"] for example in seen)

    mistakes = [({"reward_fn": None}, "give --reward-fn"), ({"model": None}, "Name a pretrained model with --model")]
    for change, message in mistakes:
        with pytest.raises(InputError, match=message):
            train(a2c_seq2seq, flags | change, run_dir="refused")


@pytest.mark.parametrize(("name", "kind"), [("a2c_seq2seq", "gpt2"), ("discriminator_rl", "llama")])
def test_a_decoder_only_model_learns_from_references_in_both_scripts(name, kind):
    script, flags = small_run(name)
    flags = without(flags, "width", "embed_width") | {"model": tiny_hugging_face(kind, kind), "lora_rank": 2}
    results = train(script, flags, kl_coef=0.1, bf16=name == "discriminator_rl", rl_epochs=0.25, eval_limit=2)
    first = read_jsonl(Path("run/metrics.jsonl"))
    perplexities = [row["valid/perplexity"] for row in first if row["phase"] == "xe" and "valid/perplexity" in row]
    assert perplexities[1] < 0.8 * perplexities[0] and results["rl_updates"] == 1
    new = {"init": "run/best.pt", "predict": f"{flags['data']}/test.jsonl", "run_dir": "new", "max_length": 8}
    script.main(script.Args(**new, bf16=name == "discriminator_rl"))
    assert texts("new")[:2] == texts("run")


def test_a_chat_that_ends_with_the_assistant_brings_its_reference():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write_jsonl(Path("chats.jsonl"), [{"messages": chat}] * 2)
    example = PairReader(()).read_examples("chats.jsonl")[0]
    assert (example["src_messages"], example["refs"], example["messages"]) == (chat[:1], ["Hello"], chat)
    write_jsonl(Path("chats.jsonl"), [{"messages": chat}, {"messages": [{"content": "Hi"}]}])
    with pytest.raises(InputError, match='line 2: expected a text, or messages that each have a "role"'):
        PairReader(()).read_examples("chats.jsonl")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward_fn": None}, "Give --reward-fn"),
        ({"samples": 1}, "--samples"),
        ({"model": "gpt2"}, "--model gpt2 has no chat template"),
    ],
)
def test_grpos_mistakes(flags, change, message, refusal):
    tiny_hugging_face("gpt2", "gpt2")
    assert message in refusal(grpo, flags | change)
    assert not Path("run").exists()


TRL_REWARDS = """
calls = []

def by_keyword(prompts, completions, completion_ids, answer, truncated, trainer_state, **kwargs):
    calls.append(locals() | {"step": trainer_state.global_step})
    return [float(len(ids)) for ids in completion_ids]

async def only_chats(completions, **kwargs):
    return [1.5 if isinstance(completion, list) else None for completion in completions]
"""


def test_rewards_in_trls_form_get_trls_keywords_and_may_leave_a_text_out(flags):
    Path("trl_rewards.py").write_text(TRL_REWARDS)
    _, task = opened(grpo, flags)
    reward = OwnReward("trl_rewards.py:by_keyword,only_chats")
    is_chat = ["src_messages" in example for example in task.train.examples]
    batch = task.train.batch([is_chat.index(False), is_chat.index(True)])
    tokens = pad_groups(task.subwords.target_ids([["ab", "abcdef"]] * 2, 4, "references"))

    rewards = reward(batch, tokens)
    [call] = sys.modules["_own_reward"].calls
    text, chat = (example["prompt"] for example in batch.examples)
    assert call["prompts"] == [text, text, chat, chat]
    assert call["completions"] == ["ab", "abcd", *([{"role": "assistant", "content": x}] for x in ("ab", "abcd"))]
    assert list(map(task.subwords.tokenizer.decode, call["completion_ids"])) == ["ab</turn>", "abcd"] * 2
    assert call["answer"] == [{"letters": "abcdefgh"}] * 4
    assert call["truncated"] == [False, True] * 2
    assert rewards["reward"].tolist() == [[3, 4], [4.5, 5.5]]
    assert rewards["reward_only_chats"].nanmean() == 1.5


def test_a_run_logs_a_part_where_it_is_given(flags):
    def parts(texts, examples):
        return {"length": list(map(len, texts)), "chat": [2 if "src_messages" in row else None for row in examples]}

    results = train(grpo, flags, reward_fn=parts)
    assert results["after_rl"]["test"].get("reward_chat", 2) == results["after_rl"]["valid"].get("reward_chat", 2) == 2
    assert {row.get("charts/reward_chat", 2) for row in read_jsonl(Path("run/metrics.jsonl"))} == {2}
    rollouts = read_jsonl(Path("run/rollouts.jsonl"))
    assert {"reward_chat" in row for row in rollouts} == {True, False}
    assert all(row["reward"] == len(row["text"]) + row.get("reward_chat", 0) for row in rollouts)


@pytest.mark.parametrize("has_spread", [True, False])
def test_a_run_without_spread_says_that_it_learns_nothing(flags, has_spread, capsys):
    def reward(texts, examples):
        return [has_spread * n for n in range(len(texts))]

    train(grpo, flags, reward_fn=reward, rl_steps=30, eval_every=30, samples=2, max_length=1, batch_size=1)
    assert capsys.readouterr().out.count("learning nothing") == (not has_spread)
    rows = [row for row in read_jsonl(Path("run/metrics.jsonl")) if "charts/episodic_return" in row]
    assert len(rows) == 30
    assert {row["charts/groups_without_spread"] for row in rows} == {1 - has_spread}
    assert {row["charts/group_reward_std"] for row in rows} == {has_spread / 2}
    assert max(row["charts/truncated"] for row in rows) == 1


def test_grpo_trains_an_encoder_decoder(flags):
    write_jsonl(Path("prompts.jsonl"), [{"prompt": "b" * n, "answer": {"letters": "abc"}} for n in range(1, 21)])
    train(grpo, flags, model=tiny_hugging_face("t5", "t5"))
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))
