"""The runs that the release makes for these tests, from its own `small_run`.

`model` has the flags that --init must bring back, and `task` those that it does not. `stops` names, by phase, the
function of the released script during whose first call the run is stopped. There is no dropout, so that supervised
training can be compared without relying on the order of random draws.
"""

_XE_AND_RL = {"xe": "_supervised_update", "rl": "_rl_update"}


def _case(script, model=None, task=None, stops=None):
    return {"script": script, "model": {"dropout": 0.0} | (model or {}), "task": task or {}, "stops": stops or {}}


CASES = {
    "scst": _case("scst", stops=_XE_AND_RL),
    "scst-fusion": _case("scst", {"model": "fusion", "review_steps": 2, "fusion_steps": 2, "top_words": 5}),
    "beam_baseline": _case("beam_baseline", {"model": "meshed", "heads": 2, "memory_slots": 3}, stops=_XE_AND_RL),
    "a2c_seq2seq": _case("a2c_seq2seq", stops=_XE_AND_RL),
    "a2c_seq2seq-retrieval": _case(
        "a2c_seq2seq",
        {"layers": 2, "brnn": "sum", "input_feeding": True, "modern": False}
        | {"retriever_width": 4, "retriever_epochs": 1, "search_epochs": 1},
        task={"reward": "retrieval", "pool_size": 3},
        stops={"retriever": "_ranking_loss", "rl": "_rl_update"},
    ),
    "discriminator_rl": _case("discriminator_rl", stops={"fluency": "_discriminator_update"} | _XE_AND_RL),
    "discriminator_rl-no_coverage": _case("discriminator_rl", {"coverage": False, "answer": "enc"}),
    "codraw_teller_rl": _case(
        "codraw_teller_rl", {"drawer_dropout": 0.0}, stops={"drawer_a": "_drawer_update"} | _XE_AND_RL
    ),
    "codraw_teller_rl-half_b": _case(
        "codraw_teller_rl", {"drawer_dropout": 0.0, "half": "b", "checklist": False, "drawer_attention": False}
    ),
}
