"""What a chat model reads for each kind of prompt, and what it learns to end a turn with."""

import json
import shutil
import time
from pathlib import Path

import pytest

from common.data.subwords import Subwords
from common.errors import InputError
from common.prompts.encoding import encode_prompts
from common.prompts.files import read_inputs

from helpers import write_jsonl
from tiny_models import CHAT_TEMPLATE, tiny_hugging_face, tiny_subwords


@pytest.fixture
def with_template(model_folders):
    def subwords(template=CHAT_TEMPLATE, **flags):
        shutil.copytree(model_folders["text"], "llama", dirs_exist_ok=True)
        Path("llama/chat_template.jinja").write_text(template)
        return tiny_subwords("llama", **flags)

    return subwords


def read(subwords, row, limit=200):
    """The text that the model gets for a row of a prompts file."""
    write_jsonl(Path("prompts.jsonl"), [row, row])
    prompts = encode_prompts(read_inputs("prompts.jsonl", (), None)[:1], subwords, limit, 8, "inputs")
    return subwords.as_read(prompts[0].ids)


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
def test_a_prompt_is_templated_once(row, expected, with_template):
    assert read(with_template(), row) == expected


def test_tools_and_their_calls_reach_the_template(with_template):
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
def test_cutting_keeps_who_said_what(turns, kept, with_template):
    subwords = with_template()
    rules = "system:be rude"  # as long as the template's own
    assert read(subwords, {"prompt": chat(rules, *turns)}, limit=3) == read(subwords, {"prompt": chat(rules, *kept)})


def test_a_rendered_prompt_that_is_too_long_is_refused(with_template):
    with pytest.raises(InputError, match="would break its template"):
        read(with_template(), {"prompt": f"<turn>user:{'a' * 99}</turn><turn>assistant:"}, limit=3)


def test_a_runs_prompts_keep_their_date(monkeypatch, with_template):
    subwords = with_template("{{ 'A' * strftime_now('%d') | int }}" + CHAT_TEMPLATE)
    today = read(subwords, {"prompt": "hi"})
    assert today.count("A") == time.localtime().tm_mday
    monkeypatch.setattr(time, "strftime", lambda _: "32")
    assert read(Subwords(subwords.description), {"prompt": "hi"}) == today
    assert read(tiny_subwords("llama"), {"prompt": "hi"}) != today


def test_the_template_takes_options(with_template):
    template = CHAT_TEMPLATE + "{% if enable_thinking is not false %}think{% endif %}"
    assert read(with_template(template), {"prompt": "hi"}).endswith("assistant:think")
    quiet = with_template(template, template_options=("enable_thinking=False",))
    assert read(quiet, {"prompt": "hi"}).endswith("assistant:")
    with pytest.raises(InputError, match="--template-options"):
        with_template(template, template_options=("enable_thinking",))


def test_a_reference_ends_as_the_template_ends_a_turn(with_template):
    subwords = with_template()
    [[target]] = subwords.target_ids([["ab"]], 8, "references")
    assert subwords.as_read(target) == "ab</turn>"
    assert json.loads(Path("llama/tokenizer_config.json").read_text())["eos_token"] == "</s>"


def test_a_prompt_that_shares_a_sign_with_the_template_is_put_into_it(with_template):
    template = "{% for m in messages %}:: ask\n{{ m.content }}\n{% endfor %}{{ ':: reply' if add_generation_prompt }}"
    subwords = with_template(template)
    assert read(subwords, {"prompt": "end with ::::"}) == ":: ask\nend with ::::\n:: reply"
    assert read(subwords, {"prompt": "say :: reply"}) == ":: ask\nsay :: reply\n:: reply"
    assert read(subwords, {"prompt": ":: ask\nhi\n:: reply"}) == ":: ask\nhi\n:: reply"


CALL = '{"name": "add", "arguments": {"a": "b"}}'
TOOL_USE = {
    "conversations": [
        {"from": "human", "value": "sum"},
        {"from": "function_call", "value": CALL},
        {"from": "observation", "value": "five"},
    ],
    "tools": '[{"name": "add"}]',
}


def test_tools_and_calls_in_json_text_take_the_templates_own_form(with_template):
    template = (
        "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}"
        "{% for message in messages %}<turn>{{ message.content }}"
        "{% for call in message.tool_calls %}?{{ call.function.name }}:{{ call.function.arguments.a }}{% endfor %}"
        "</turn>{% endfor %}"
    )
    assert read(with_template(template), TOOL_USE) == "add<turn>sum</turn><turn>?add:b</turn><turn>five</turn>"


@pytest.mark.parametrize("as_text", [True, False])
def test_tools_and_calls_reach_a_template_without_a_place_for_them(as_text, with_template):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": json.loads(CALL)}]}
    row = TOOL_USE if as_text else {"prompt": [*chat("user:sum"), call, *chat("tool:five")], "tools": [{"name": "add"}]}
    write_jsonl(Path("prompts.jsonl"), [row])
    [example] = read_inputs("prompts.jsonl", (), None)
    assert with_template().render(example.chat) == (
        '<turn>system:You can call these tools:\n{"name": "add"}</turn><turn>user:sum</turn>'
        f"<turn>assistant:{CALL}</turn><turn>tool:five</turn><turn>assistant:"
    )


def test_a_template_that_drops_a_message_is_refused(with_template):
    subwords = with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}</turn>{% endfor %}")
    with pytest.raises(InputError, match=r"line 1: .* drops its system message"):
        read(subwords, {"prompt": "hi", "system": "b"})


def test_text_parts_reach_a_template_that_reads_only_texts(with_template):
    parts = [{"type": "text", "text": "hi"}]
    assert read(with_template(), {"prompt": [{"role": "user", "content": parts}]}) == read(
        with_template(), {"prompt": "hi"}
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_a_plain_text_keeps_its_start(kind):
    subwords = tiny_subwords(tiny_hugging_face(kind, kind), prompt="{src}?")
    text = read(subwords, {"article": "abcdefghijklmnop"}, limit=5)
    assert "abcd" in text and "p" not in text and ("?" in text or kind == "t5")


@pytest.mark.parametrize(
    ("prompt", "kept"),
    [
        ("first " + "word " * 10**6, "user:first word"),
        (chat("user:" + "word " * 10**6 + "last"), "word last</turn>"),
        ([*chat("user:old", "assistant:older") * 3000, *chat("user:last")], "older</turn><turn>user:last"),
    ],
    ids=["text", "message", "exchanges"],
)
def test_a_huge_prompt_is_cut_without_reading_it_again_and_again(prompt, kept, with_template, monkeypatch):
    subwords = with_template()
    lengths = []
    tokenize = type(subwords.tokenizer).__call__

    def counted(self, text, **options):
        lengths.append(len(text))
        return tokenize(self, text, **options)

    monkeypatch.setattr(type(subwords.tokenizer), "__call__", counted)
    assert kept in read(subwords, {"prompt": prompt}, limit=60)
    assert sum(lengths) < 500_000
