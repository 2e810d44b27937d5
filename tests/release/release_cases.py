"""The runs that the releases make for these tests.

`model` has the flags that --init must bring back, and `task` those that it does not. `stops` names, by phase, the
function of the released script during whose first call the run is stopped. There is no dropout, so that supervised
training can be compared without relying on the order of random draws. `data` names the kind of data. All but
"split" are one file, from which the release holds out rows by its own rule.
"""

FIRST, SECOND, THIRD = "f6448c3", "1a9182c", "ea0d0f4"

_XE_AND_RL = {"xe": "_supervised_update", "rl": "_rl_update"}
_RL = {"rl": "_rl_update"}
_THIRD_RL = {"rl": "rl_update"}
_OLD_REWARD = {"relevance_gamma": 0.5}


def _case(script, model=None, task=None, stops=None, release=FIRST, data="split", pretrained=None):
    case = {"script": script, "model": {"dropout": 0.0} | (model or {}), "task": task or {}, "stops": stops or {}}
    return case | {"release": release, "data": data, "pretrained": pretrained}


def _grpo(release, data, stops, **model):
    return {"script": "examples.grpo", "release": release, "data": data, "stops": stops, "model": model}


RUNS = {
    "scst": _case("scst", stops=_XE_AND_RL, data="unsplit"),
    "scst-fusion": _case("scst", {"model": "fusion", "review_steps": 2, "fusion_steps": 2, "top_words": 5}),
    "scst-transformer": _case("scst", {"model": "transformer", "heads": 2}),
    "scst-review_net": _case("scst", {"model": "review_net", "review_steps": 2, "top_words": 5}),
    "beam_baseline": _case("beam_baseline", {"model": "meshed", "heads": 2, "memory_slots": 3}, stops=_XE_AND_RL),
    "a2c_seq2seq": _case("a2c_seq2seq", stops=_XE_AND_RL, data="unsplit"),
    "a2c_seq2seq-retrieval": _case(
        "a2c_seq2seq",
        {"layers": 2, "brnn": "sum", "input_feeding": True, "modern": False}
        | {"retriever_width": 4, "retriever_epochs": 1, "search_epochs": 1},
        task={"reward": "retrieval", "pool_size": 3},
        stops={"retriever": "_ranking_loss", "rl": "_rl_update"},
    ),
    "discriminator_rl": _case(
        "discriminator_rl", task=_OLD_REWARD, stops={"fluency": "_discriminator_update"} | _XE_AND_RL, data="unsplit"
    ),
    "discriminator_rl-no_coverage": _case("discriminator_rl", {"coverage": False, "answer": "enc"}, _OLD_REWARD),
    "codraw_teller_rl": _case(
        "codraw_teller_rl", {"drawer_dropout": 0.0}, stops={"drawer_a": "_drawer_update"} | _XE_AND_RL, data="unsplit"
    ),
    "codraw_teller_rl-half_b": _case(
        "codraw_teller_rl", {"drawer_dropout": 0.0, "half": "b", "checklist": False, "drawer_attention": False}
    ),
    "second-scst": _case("scst", stops=_RL, release=SECOND, data="unsplit"),
    "second-beam_baseline": _case("beam_baseline", stops=_RL, release=SECOND, data="unsplit"),
    "second-a2c_seq2seq": _case("a2c_seq2seq", stops=_XE_AND_RL, release=SECOND, data="unsplit"),
    "second-a2c_seq2seq-t5": _case(
        "a2c_seq2seq", stops=_RL, release=SECOND, data="unsplit", pretrained={"model": "t5"}
    ),
    "second-a2c_seq2seq-llama-lora": _case(
        "a2c_seq2seq", stops=_RL, release=SECOND, pretrained={"model": "llama", "lora_rank": 2}
    ),
    "second-discriminator_rl": _case("discriminator_rl", task=_OLD_REWARD, stops=_RL, release=SECOND, data="unsplit"),
    "second-codraw_teller_rl": _case(
        "codraw_teller_rl", {"drawer_dropout": 0.0}, stops=_RL, release=SECOND, data="unsplit"
    ),
    "second-grpo": _grpo(SECOND, "prompts", _RL, lora_rank=0),
    "second-grpo-lora": _grpo(SECOND, "prompts", _RL, lora_rank=2),
    **{
        f"third-{script}": _case(script, stops=_THIRD_RL, release=THIRD, data="unsplit")
        for script in ("scst", "beam_baseline", "a2c_seq2seq", "discriminator_rl")
    },
    "third-codraw_teller_rl": _case(
        "codraw_teller_rl", {"drawer_dropout": 0.0}, stops=_THIRD_RL, release=THIRD, data="unsplit"
    ),
    "third-scst-photos": _case("scst", stops=_THIRD_RL, release=THIRD, data="captioned photos"),
    "third-a2c_seq2seq-llama-lora": _case(
        "a2c_seq2seq", stops=_THIRD_RL, release=THIRD, data="unsplit", pretrained={"model": "llama", "lora_rank": 2}
    ),
    "third-grpo": _grpo(THIRD, "prompts", _THIRD_RL, lora_rank=0),
    "third-grpo-lora": _grpo(THIRD, "prompts", _THIRD_RL, lora_rank=2, kl_coef=0.1),
    "third-grpo-photos": _grpo(THIRD, "prompts with photos", _THIRD_RL, lora_rank=0),
    "third-grpo-photos-lora": _grpo(
        THIRD, "captioned photos", {"xe": "xe_update"} | _THIRD_RL, lora_rank=2, xe_steps=3
    ),
}
CASES = RUNS | {"generators": {"release": SECOND}}
