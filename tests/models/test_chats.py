"""What a chat model reads for each kind of prompt, and what it learns to end a turn with."""

import json
import time
from pathlib import Path

import pytest
import transformers

from common.data.subwords import Subwords
from common.errors import InputError
from common.padding import END, FIRST_WORD
from common.pairs.files import PairReader

from helpers import write_jsonl
from small_runs import CHAT_TEMPLATE, tiny_hugging_face, tiny_subwords


def with_template(template=CHAT_TEMPLATE, **flags):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_hugging_face("llama", "llama"))
    tokenizer.chat_template = template
    tokenizer.save_pretrained("llama")
    return tiny_subwords("llama", **flags)


def read(subwords, row, limit=200):
    """The text that the model gets for a row of a prompts file."""
    write_jsonl(Path("prompts.jsonl"), [row])
    examples = PairReader((), need_output=False).read_examples("prompts.jsonl")
    [ids] = subwords.input_ids(examples, limit, 8, "inputs")
    return subwords.tokenizer.decode([i - FIRST_WORD for i in ids])


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(":", 1), strict=True)) for turn in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "hi"}, "<turn>system:be kind</turn><turn>user:hi</turn><turn>assistant:"),
        ({"prompt": "<turn>user:hi</turn><turn>assistant:so"}, "<turn>user:hi</turn><turn>assistant:so"),
        (
            {"prompt": chat("system:B", "user:hi", "assistant:so")},
            "<turn>system:B</turn><turn>user:hi</turn><turn>assistant:so",
        ),
        (
            {"messages": chat("system:B", "user:hi", "assistant:the reply")},
            "<turn>system:B</turn><turn>user:hi</turn><turn>assistant:",
        ),
        (
            {"conversations": [{"from": who, "value": who[0]} for who in ("system", "human", "gpt", "human")]},
            "<turn>system:s</turn><turn>user:h</turn><turn>assistant:g</turn><turn>user:h</turn><turn>assistant:",
        ),
    ],
    ids=["text", "rendered", "prefill", "reply", "sharegpt"],
)
def test_a_prompt_is_templated_once(row, expected):
    assert read(with_template(), row) == expected


def test_tools_and_their_calls_reach_the_template():
    template = (
        "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{% for message in messages %}"
        "<turn>{{ message.content }}{% for call in message.tool_calls or [] %}?{{ call.name }}{% endfor %}</turn>"
        "{% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    row = {"prompt": [*chat("user:sum"), call, *chat("tool:five")], "tools": [{"name": "adder"}]}
    assert read(with_template(template), row) == "adder<turn>sum</turn><turn>?add</turn><turn>five</turn>"


@pytest.mark.parametrize(
    ("turns", "kept"),
    [
        (["user:abcdefgh"], ["user:fgh"]),
        (["user:old", "assistant:older", "user:new"], ["user:new"]),
    ],
)
def test_cutting_keeps_who_said_what(turns, kept):
    subwords = with_template()
    rules = "system:be rude"  # as long as the template's own
    assert read(subwords, {"prompt": chat(rules, *turns)}, limit=3) == read(subwords, {"prompt": chat(rules, *kept)})


def test_a_rendered_prompt_that_is_too_long_is_refused():
    with pytest.raises(InputError, match="would break its template"):
        read(with_template(), {"prompt": f"<turn>user:{'a' * 99}</turn><turn>assistant:"}, limit=3)


def test_a_runs_prompts_keep_their_date(monkeypatch):
    subwords = with_template("{{ 'A' * strftime_now('%d') | int }}" + CHAT_TEMPLATE)
    today = read(subwords, {"prompt": "hi"})
    assert today.count("A") == time.localtime().tm_mday
    monkeypatch.setattr(time, "strftime", lambda _: "32")
    assert read(Subwords(subwords.description), {"prompt": "hi"}) == today
    assert read(tiny_subwords("llama"), {"prompt": "hi"}) != today


def test_the_template_takes_options():
    template = CHAT_TEMPLATE + "{% if enable_thinking is not false %}think{% endif %}"
    assert read(with_template(template), {"prompt": "hi"}).endswith("assistant:think")
    quiet = with_template(template, template_options=("enable_thinking=False",))
    assert read(quiet, {"prompt": "hi"}).endswith("assistant:")
    with pytest.raises(InputError, match="--template-options"):
        with_template(template, template_options=("enable_thinking",))


def test_a_reference_ends_as_the_template_ends_a_turn():
    subwords = with_template()
    [[target]] = subwords.target_ids([["ab"]], 8, "references")
    assert target[-1] == END and subwords.tokenizer.decode(subwords.end) == "</turn>"
    assert json.loads(Path("llama/tokenizer_config.json").read_text())["eos_token"] == "</s>"
