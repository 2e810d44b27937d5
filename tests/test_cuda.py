"""A GPU against the CPU. Without a GPU these tests skip."""

import copy
import signal
from pathlib import Path

import pytest
import torch
from test_graphs import assert_replays_draw_by_the_seed, assert_replays_follow_inputs_and_weights
from torch.utils._pytree import tree_map_only

from common import load, ranks
from common.decoding import beam_search, sample
from common.metrics.bleu import bleu_counts, coco_bleu, sentence_bleu
from common.metrics.cider import CiderD
from common.padding import END, FIRST_WORD, PAD, START, UNKNOWN
from common.scoring import teacher_force

from helpers import assert_same_run, before_update, read_jsonl, train, weights
from models.test_generators import ALL, GENERATORS, OWN_GENERATORS, PRETRAINED
from small_runs import SCRIPTS, small_run, without
from tiny_models import tiny_hugging_face

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def _deterministic_and_without_tf32():
    ranks.choose_device(cuda=True, deterministic=True)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.use_deterministic_algorithms(False)


def on_both(name):
    """The model and its inputs on the CPU, and copies of them on the GPU."""
    model, inputs = GENERATORS[name]()
    inputs = inputs(ALL)
    return (model, inputs), (copy.deepcopy(model).cuda(), tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs))


@pytest.mark.parametrize("name", GENERATORS)
def test_decoding_scores_and_gradients_are_the_cpus(name):
    cpu, gpu = on_both(name)
    tokens = sample(cpu[0], cpu[0].encode(cpu[1]), 12, 8)

    def everything(model, inputs, device):
        memory = model.encode(inputs)
        scored = teacher_force(model, memory, tokens.to(device), temperature=0.7)
        values = [scored.log_prob(), scored.entropy()]
        loss = sum(value.mean() for value in values)
        gradients = torch.autograd.grad(loss, model.parameters(), materialize_grads=True)
        return [beam_search(model, memory, 1, 8), beam_search(model, memory, 3, 8), *values, *gradients]

    expected = everything(*cpu, "cpu")
    torch.testing.assert_close(everything(*gpu, "cuda"), expected, atol=1e-4, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("name", GENERATORS)
def test_first_tokens_are_drawn_with_the_cpus_probabilities(name):
    (cpu_model, cpu_inputs), (model, inputs) = on_both(name)
    tokens = sample(model, model.encode(inputs), 20_000, 1, temperature=1.5).cpu()
    assert not torch.isin(tokens, torch.tensor([PAD, START, UNKNOWN])).any()

    drawn = tokens[0].unique()
    shares = (tokens[0] == drawn).float().mean(0)
    memory = {key: value[:1] for key, value in cpu_model.encode(cpu_inputs).items()}
    expected = teacher_force(cpu_model, memory, drawn[None, :, None], temperature=1.5).log_prob().exp()
    torch.testing.assert_close(shares, expected.flatten(), atol=0.015, rtol=0)


@pytest.mark.parametrize("name", OWN_GENERATORS)
@pytest.mark.parametrize("bf16", [False, True])
def test_a_replayed_graph_sees_new_inputs_and_weights(name, bf16):
    _, (model, inputs) = on_both(name)
    assert_replays_follow_inputs_and_weights(model, inputs, bf16)


@pytest.mark.parametrize("name", OWN_GENERATORS)
def test_a_replayed_graph_draws_new_samples_and_follows_the_seed(name):
    _, (model, inputs) = on_both(name)
    assert_replays_draw_by_the_seed(model, inputs)


def test_rewards_are_the_cpus():
    def texts(*shape):
        lengths = torch.randint(1, 9, (*shape, 1))
        words = torch.randint(FIRST_WORD, FIRST_WORD + 4, (*shape, 9))
        places = torch.arange(9)
        return torch.where(places < lengths, words, torch.where(places == lengths, END, PAD))

    refs = texts(20, 3)
    tokens = texts(20, 5)
    references = [[[i for i in row if i] for row in group] for group in refs.tolist()]

    def rewards(device):
        cider_d = CiderD(references, torch.device(device))
        counts = bleu_counts(tokens.to(device), refs.to(device))
        by_cider = cider_d(tokens.to(device), torch.arange(20, device=device), refs.to(device))
        return [by_cider, coco_bleu(counts), sentence_bleu(counts)]

    expected = rewards("cpu")
    assert all(reward.max() > 0.1 for reward in expected)
    torch.testing.assert_close(rewards("cuda"), expected, atol=1e-5, rtol=1e-4, check_device=False)


OPTIONS = [
    *((name, {}) for name in SCRIPTS),
    *((name, {"bf16": True, "kl_coef": 0.1, "micro_batch_size": 3}) for name in SCRIPTS),
    *((name, {"compile": True, "bf16": bf16}) for name in SCRIPTS for bf16 in (False, True)),
    *(("scst", {"model": model}) for model in ("transformer", "review_net", "meshed")),
    ("scst", {"scheduled_sampling": 0.5, "bleu_weight": 1, "ppo_epochs": 2, "baseline": "greedy", "eval_beam_size": 2}),
    ("a2c_seq2seq", {"reward": "retrieval", "pool_size": 3, "retriever_width": 4, "input_feeding": True, "layers": 2}),
    ("a2c_seq2seq", {"model": "t5"}),
    ("a2c_seq2seq", {"model": "bart", "bf16": True}),
    ("a2c_seq2seq", {"model": "llama", "lora_rank": 2, "bf16": True, "kl_coef": 0.1}),
    ("a2c_seq2seq", {"model": "llama", "lora_rank": 2, "bf16": True, "compile": True}),
    *(("grpo", {"bf16": bf16, "compile": graphs}) for bf16 in (False, True) for graphs in (False, True)),
    ("grpo", {"lora_rank": 0, "kl_coef": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_a_stopped_run_resumes_exactly_and_its_model_opens_on_a_cpu(name, options, monkeypatch, capsys):
    script, flags = small_run(name)
    flags |= options | {"cuda": True}
    if options.get("model") in PRETRAINED:
        flags = without(flags, "width") | {"model": tiny_hugging_face(options["model"], "pretrained")}
    train(script, flags, run_dir="whole")
    assert "Running on cuda" in capsys.readouterr().out

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        before_update(patch, "rl", 2, lambda *_: signal.raise_signal(signal.SIGTERM))
        train(script, flags, run_dir="stopped")
    train(script, flags, run_dir="stopped")
    assert_same_run("whole", "stopped")
    assert all(weight.is_cpu for weight in weights("whole/best.pt").values())


def test_a_loaded_model_writes_the_same_on_both():
    script, flags = small_run("a2c_seq2seq")
    train(script, flags, cuda=True, xe_epochs=8)
    sources = [row["src"] for row in read_jsonl(Path(flags["data"], "test.jsonl"))]
    assert load("run/best.pt", "cuda").generate(sources) == load("run/best.pt", "cpu").generate(sources)
