"""Whole runs on prompts: examples/grpo.py, and decoder-only models and LoRA in the scripts."""

import json
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import a2c_seq2seq
from common import load
from common.checkpoint import Checkpoint
from common.cli import launch
from common.errors import InputError
from common.log import Logger
from common.models.generator import frozen_copy
from common.pairs.files import PairReader
from common.prompts.rollouts import rewards_of
from common.prompts.samples import Sample
from common.prompts.stored import suits_bf16
from common.rewards import OwnReward
from examples import format_task, grpo

from helpers import (
    Recorder,
    assert_same_run,
    command_line,
    gradient,
    metrics,
    read_jsonl,
    same,
    stop_before,
    train,
    weights,
    write_jsonl,
)
from small_runs import main_locals, small_run, without
from tiny_models import tiny_hugging_face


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
    grpo.main(grpo.Args(init="run/best.pt", predict="new.jsonl", run_dir="newer"))
    assert texts("newer") == texts("run") == Path("newer/predictions.txt").read_text().splitlines()
    assert max(row.get("charts/sampler_scorer_gap", 0) for row in metrics("run")) < 1e-5


def test_a_loaded_model_takes_beams_and_a_length(flags):
    train(grpo, flags, rl_steps=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    prompts = ["a", "bb", "why?", "no"]
    expected = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = torch.tensor([inputs["input_ids"]])
        written = exported.generate(ids, num_beams=3, length_penalty=0.0, max_new_tokens=4)[0, ids.shape[1] :]
        expected.append(tokenizer.decode([i for i in written if i not in (2, 3)]))
    assert load("run/best.pt", "cpu", beam_size=3, max_length=4).generate([*prompts, " "]) == [*expected, ""]
    assert load("run/best.pt", "cpu", max_length=4).generate(prompts) != expected


def test_the_micro_batches_bound_the_rows_that_are_sampled_and_the_tokens_of_a_pass(flags, monkeypatch):
    sampled_rows, scored_tokens = [], []
    forward = transformers.LlamaModel.forward

    def watched(model, input_ids, **inputs):
        if torch.is_grad_enabled():
            scored_tokens.append(input_ids.numel())
        else:
            sampled_rows.append(len(input_ids))
        return forward(model, input_ids, **inputs)

    monkeypatch.setattr(transformers.LlamaModel, "forward", watched)
    options = {"eval_limit": 7, "samples": 3, "micro_batch_size": 2, "micro_batch_tokens": 200, "kl_coef": 0.1}
    train(grpo, without(flags, "data", "reward_fn") | options, rl_steps=1)
    assert max(sampled_rows) == 6 and 150 < max(scored_tokens) <= 200
    results = json.loads(Path("run/results.json").read_text())
    assert results["metric"] == "success" and results["after_rl"]["test"]["success"] == 0


def test_by_default_a_long_prompt_is_still_read_once_for_short_outputs(flags):
    main = main_locals(grpo, flags | {"model": tiny_hugging_face("llama", "roomy", max_position_embeddings=4096)})
    samples = [Sample({}, [4] * 1000).followed_by([9] * 20, True)] * 8
    assert len(grpo.split_into_micro_batches(main.model, samples, main.decoding, None)) == 1
    assert len(grpo.split_into_micro_batches(main.model, samples, main.decoding, 384)) == 8


def test_bfloat16_is_a_gpus_default_except_for_an_adapter_as_the_model(flags, monkeypatch):
    train(grpo, flags, rl_steps=0)
    train(grpo, flags, rl_steps=0, model="run/model/adapter", run_dir="on_adapter")
    assert json.loads(Path("run/config.json").read_text())["args"]["bf16"] is False
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert suits_bf16("llama", None) and suits_bf16(None, Checkpoint.load(Path("run/best.pt")))
    assert not suits_bf16("run/model/adapter", None)
    assert not suits_bf16(None, Checkpoint.load(Path("on_adapter/best.pt")))


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary()
        self.held = self.peak = 0

    def free(self, size):
        self.held -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[storage] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result


def counting(texts, examples, ids):
    return {"reward": torch.arange(len(texts)) ** 2.0}


def test_the_memory_of_the_backward_passes_does_not_grow_with_the_batch(flags):
    main = main_locals(grpo, flags | {"model": tiny_hugging_face("llama", "wide", hidden_size=256)})

    def peak(prompts, samples, micro_batch_tokens):
        args = replace(main.args, samples=samples, micro_batch_tokens=micro_batch_tokens)
        batch = [Sample({}, [4 + n] * 30).followed_by([9] * 20, True) for n in range(prompts) for _ in range(samples)]
        with PeakMemory() as memory:
            grpo.rl_update(args, Logger(), main.model, None, Recorder(main.model), batch, main.decoding, counting)
        return memory.peak

    assert peak(4, 8, 128) < 1.01 * peak(2, 4, 128)
    assert peak(4, 8, 1024) > 3 * peak(2, 4, 128)


def test_a_killed_lora_run_resumes_to_identical_weights(flags):
    flags |= {"kl_coef": 0.1, "micro_batch_size": 3, "ppo_epochs": 2, "eval_samples": 2}
    train(grpo, flags, run_dir="whole")
    stop_before(grpo, flags, "rl", 4)
    grpo.main(grpo.Args(run_dir="run"))
    assert_same_run("run", "whole")
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))


def plain_log_probs(model, one, temperature=1.0):
    """[T, V] along a sample, from the library's plain pass."""
    logits = model(torch.tensor([one.prompt_ids + one.ids])).logits[0, len(one.prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(1)


@pytest.mark.parametrize(("baseline", "kl_coef", "micro_batch_tokens"), [("group", 0.3, 1000), ("loo", 0.0, 1)])
def test_grpos_gradient_is_the_headers(flags, baseline, kl_coef, micro_batch_tokens):
    options = {"baseline": baseline, "micro_batch_tokens": micro_batch_tokens, "kl_coef": kl_coef}
    main = main_locals(grpo, flags | options | {"samples": 3, "max_grad_norm": 1e9, "temperature": 2.0})
    model = main.model
    start = frozen_copy(model)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.3)
    samples = grpo.roll_out(main.args, model, main.train[:3], main.decoding)
    reward = OwnReward(lambda texts, examples: [0, 1, 2, 1, 1, 1, 4, 0, 2]).score
    logger = Logger()
    optimizer = Recorder(model)
    rows_read = []
    hook = model.register_forward_pre_hook(
        lambda _, __, given: rows_read.append(len(given["input_ids"])), with_kwargs=True
    )
    grpo.rl_update(main.args, logger, model, start if kl_coef else None, optimizer, samples, main.decoding, reward)
    hook.remove()
    assert sum(rows_read) == (3 if kl_coef else 4)  # each prompt once, or only the samples that have an advantage

    advantages = [-1.5, 0, 1.5, 0, 0, 0, 3, -3, 0] if baseline == "loo" else [-1, 0, 1, 0, 0, 0, 1, -1, 0]
    loss = 0
    for one, advantage in zip(samples, advantages, strict=True):
        log_probs = plain_log_probs(model, one, 2.0)
        kl = (log_probs.exp() * (log_probs - plain_log_probs(start, one, 2.0))).sum()
        loss += (-advantage * log_probs[range(len(one.ids)), one.ids].sum() + kl_coef * kl) / 9
    torch.testing.assert_close(optimizer.gradient, gradient(model, loss), atol=1e-3, rtol=1e-3)
    assert logger.take_means()["tokens"] == sum(len(one.ids) for one in samples)


def test_a_second_ppo_epoch_has_no_gradient_from_tokens_that_moved_too_far(flags):
    main = main_locals(grpo, flags | {"samples": 2, "ppo_epochs": 2, "clip_coef": 0.1, "max_grad_norm": 1e9})
    model = main.model
    start = frozen_copy(model)
    samples = grpo.roll_out(main.args, model, main.train[:3], main.decoding)

    class OneStep(Recorder):
        def step(self):
            if not hasattr(self, "gradient"):
                torch.optim.SGD(model.parameters(), lr=0.03).step()
            super().step()

    optimizer = OneStep(model)
    logger = Logger()
    grpo.rl_update(main.args, logger, model, None, optimizer, samples, main.decoding, counting)

    loss = 0
    is_left_out = []
    for one, advantage in zip(samples, [-(0.5**0.5), 0.5**0.5] * 3, strict=True):
        ratio = (plain_log_probs(model, one) - plain_log_probs(start, one))[range(len(one.ids)), one.ids].exp()
        too_far = ratio > 1.1 if advantage > 0 else ratio < 0.9
        loss -= advantage * ratio[~too_far].sum() / 6
        is_left_out += too_far.tolist()
    assert 0 < sum(is_left_out) < len(is_left_out)
    torch.testing.assert_close(optimizer.gradient, gradient(model, loss), atol=1e-3, rtol=1e-3)


def test_the_gap_shows_a_sampler_that_is_not_the_scored_model(flags):
    main = main_locals(grpo, flags)
    samples = grpo.roll_out(main.args, main.model, main.train[:1], replace(main.decoding, temperature=0.5))
    logger = Logger()
    grpo.rl_update(main.args, logger, main.model, None, Recorder(main.model), samples, main.decoding, counting)
    assert logger.take_means()["charts/sampler_scorer_gap"] > 0.1


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_warm_start_on_text_imitates_the_references(flags, kind):
    write_jsonl(Path("prompts.jsonl"), [{"prompt": "b" * n, "completion": "yes"} for n in range(1, 21)])
    options = {"model": tiny_hugging_face(kind, kind), "lora_rank": 0, "xe_steps": 30, "eval_every": 30, "rl_steps": 0}
    results = train(grpo, flags | options, reward_fn=lambda texts, _: [text == "yes" for text in texts])
    assert metrics("run")[0]["valid/reward"] == 0 and results["before_rl"]["test"]["reward"] == 1


def test_with_no_updates_every_file_is_evaluated_once(flags):
    write_jsonl(Path("hard.jsonl"), [{"prompt": "c" * n} for n in range(1, 4)])
    seen = []

    def reward(texts, examples):
        seen.extend(example["src"] for example in examples)
        return list(map(len, texts))

    results = train(grpo, flags, reward_fn=reward, eval_files=("hard.jsonl",), rl_steps=0)
    assert len(seen) == len(set(seen)) and {"c", "cc", "ccc"} <= set(seen)
    lengths = [len(row["text"]) for row in read_jsonl(Path("run/predictions_hard.jsonl"))]
    assert results["after_rl"]["hard"]["reward"] == pytest.approx(sum(lengths) / 3)
    assert results["before_rl"] == results["after_rl"]


def test_pass_at_k_counts_the_prompts_with_any_sample_that_passes(flags):
    """Of each prompt's four samples, as many as the prompt has letters pass."""
    write_jsonl(Path("more.jsonl"), [{"prompt": text, "passing": len(text) % 5} for text in ("c", "ccc", "ccccc")])

    def reward(texts, examples):
        return [1.0 if n % 4 < example.get("passing", 0) else 0.5 for n, example in enumerate(examples)]

    results = train(grpo, flags, reward_fn=reward, eval_files=("more.jsonl",), rl_steps=0, eval_samples=4)
    scores = results["after_rl"]["more"]
    assert [scores[name] for name in ("pass@1", "pass@4", "sampled_reward")] == pytest.approx([1 / 3, 2 / 3, 2 / 3])


def test_the_default_length_lets_an_output_end_and_a_warning_names_the_flag(flags, capsys):
    roomy = tiny_hugging_face("llama", "roomy", max_position_embeddings=4096)
    assert main_locals(grpo, without(flags, "max_length") | {"model": roomy}).args.max_length == 1024
    assert main_locals(grpo, without(flags, "max_length")).args.max_length == 128
    results = train(grpo, flags, max_length=1, rl_steps=1)
    assert ["--max-length 1 " in warning for warning in results["warnings"]] == [True]
    assert "--max-length 1 " in capsys.readouterr().out.partition("xe      0")[0]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_in_bfloat16_the_trained_weights_stay_float32(flags, lora_rank, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["grpo.py", *command_line(flags | {"lora_rank": lora_rank}), "--bf16=True"])
    launch(grpo.main, grpo.Args)
    assert {weight.dtype for weight in weights("run/last.pt").values() if weight.ndim} == {torch.float32}
    assert 1e-5 < max(row.get("charts/sampler_scorer_gap", 0) for row in metrics("run")) < 0.1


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

    mistakes = [({"reward_fn": None}, "give --reward-fn"), ({"model": None}, "must come from --model or --init")]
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
        ({"reward_fn": None}, "without --reward-fn"),
        ({"xe_steps": 1}, "--xe-steps needs references"),
        ({"shard": True, "lora_rank": 0}, "needs torchrun"),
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
    main = main_locals(grpo, flags)
    tokenizer = main.subwords.tokenizer
    examples = [next(one.example.columns for one in main.train if one.example.chat.is_text == x) for x in (True, False)]
    outputs = tokenizer(["ab</turn>", "abcd"]).input_ids
    samples = [Sample(example, [4]).followed_by(ids, True) for example in examples for ids in outputs]

    rewards = rewards_of(samples, main.decoding, OwnReward("trl_rewards.py:by_keyword,only_chats").score)
    [call] = sys.modules["_own_reward"].calls
    text, chat = (example["prompt"] for example in examples)
    assert call["prompts"] == [text, text, chat, chat]
    assert call["completions"] == ["ab", "abcd", *([{"role": "assistant", "content": x}] for x in ("ab", "abcd"))]
    assert list(map(tokenizer.decode, call["completion_ids"])) == ["ab</turn>", "abcd"] * 2
    assert call["answer"] == [{"letters": "abcdefgh"}] * 4
    assert call["truncated"] == [False, True] * 2
    assert rewards["reward"].tolist() == [3, 4, 4.5, 5.5]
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

    results = train(grpo, flags, reward_fn=reward, rl_steps=30, eval_every=30, samples=2, max_length=1, batch_size=1)
    assert capsys.readouterr().out.partition("valid before")[0].count("learning nothing") == (not has_spread)
    assert sum("learning nothing" in warning for warning in results["warnings"]) == (not has_spread)
    rows = [row for row in read_jsonl(Path("run/metrics.jsonl")) if "charts/episodic_return" in row]
    assert len(rows) == 30
    assert {row["charts/groups_without_spread"] for row in rows} == {1 - has_spread}
    assert {row["charts/group_reward_std"] for row in rows} == {has_spread / 2}
    assert max(row["charts/truncated"] for row in rows) == 1


def test_grpo_trains_an_encoder_decoder(flags):
    write_jsonl(Path("prompts.jsonl"), [{"prompt": "b" * n, "answer": {"letters": "abc"}} for n in range(1, 21)])
    train(grpo, flags, model=tiny_hugging_face("t5", "t5"))
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))
