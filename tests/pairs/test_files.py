"""What the columns and formats of text-to-text files mean."""

import json
from pathlib import Path

import pytest

from common.errors import InputError, NoOutputs
from common.pairs.files import PairReader

from helpers import write_jsonl


def read(files, *fields, path=None):
    """The training pairs of `path`, or else of the first file."""
    for name, text in files.items():
        Path(name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    examples = PairReader(fields).read_splits(path or next(iter(files)))["train"]
    return [(example["src"], *example["refs"]) for example in examples]


@pytest.mark.parametrize(
    "names",
    [("a.src", "a.tgt"), ("train.source", "train.target"), ("src-train.txt", "tgt-train.txt"), ("t.de", "t.en"),
     ("t.deu_Latn", "t.eng_Latn")],
)  # fmt: skip
def test_parallel_files_stay_aligned_at_a_stray_carriage_return(names):
    files = dict(zip(names, ["a\rb\nc\nd\n", "1\n2\n3\r4\n"], strict=True))
    assert read(files) == [("a b", "1"), ("c", "2"), ("d", "3 4")]


def test_with_a_third_language_it_asks_which():
    files = {"train.de": "Hund\n", "train.en": "dog\n", "train.fr": "chien\n", "train.txt": "notes\n"}
    with pytest.raises(InputError, match=r"are en and fr\. .* --fields refs=LANGUAGE"):
        read(files)
    assert read(files, "refs=fr") == [("Hund", "chien")]
    Path("train.txt").unlink()
    assert read({}, "src=fr", "refs=en", path=".") == [("chien", "dog")]


@pytest.mark.parametrize("licence", ["", "\tCC-BY 2.0 (France) Attribution: tatoeba.org"])
def test_two_columns_with_no_header(licence):
    assert read({"deu.txt": f'Go.\tGeh.{licence}\n"No\tNein{licence}\n'}) == [("Go.", "Geh."), ('"No', "Nein")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"article": "a", "highlights": "b", "id": "x"}, ("a", "b")),
        ({"instruction": "Do.", "input": "a", "output": "b", "text": "Do. a b"}, ("Do.\na", "b")),
        ({"instruction": "Do.", "input": "", "output": "b"}, ("Do.", "b")),
        ({"snippet": "a", "intent": "b", "rewritten_intent": None, "question_id": 1}, ("a", "b")),
        ({"snippet": "a", "intent": "b", "rewritten_intent": "c", "question_id": 1}, ("a", "c")),
        ({"code": "a # b", "code_tokens": ["a", "("], "docstring_tokens": ["b", "c"]}, ("a (", "b c")),
        ({"question": "a", "answer": 42}, ("a", "42")),
        ({"src": "a", "refs": '["a call"]'}, ("a", '["a call"]')),
    ],
)
def test_the_columns_of_known_data_sets(row, expected):
    assert read({"a.json": [row]}) == [expected]


def test_examples_keep_the_order_of_keys_that_fingerprints_hash():
    rows = [{"refs": ["b"], "x": 1, "src": "a"}]
    rows += [{"code_tokens": ["a"], "docstring_tokens": ["b"], "partition": "train", "url": "u"}]
    keys = [["id", "refs", "x", "src"], ["id", "split", *rows[1], "src", "refs"]]
    for row, expected in zip(rows, keys, strict=True):
        Path("a.jsonl").write_text(json.dumps(row))
        assert list(PairReader().read_examples(Path("a.jsonl"))[0]) == expected


def test_a_file_to_evaluate_may_be_a_folder_of_shards_but_not_of_splits():
    Path("test1.csv").write_text("src,tgt\na,b\n")
    Path("test2.csv").write_text("src,tgt\nc,d\n")
    assert [(example["id"], example["src"]) for example in PairReader().read_examples(Path())] == [(1, "a"), (2, "c")]
    Path("train.csv").write_text("src,tgt\ne,f\n")
    with pytest.raises(InputError, match="several splits"):
        PairReader().read_examples(Path())


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def read_chat(row, need_output=True):
    write_jsonl(Path("chats.jsonl"), [row] * 2)
    return PairReader(need_output=need_output).read_examples("chats.jsonl")[0]


def test_sharegpts_messages_become_roles_and_contents():
    speakers = ["system", "human", "function_call", "observation", "gpt", "human", "gpt"]
    example = read_chat({"conversations": [{"from": name, "value": str(n)} for n, name in enumerate(speakers)]})
    roles = ["system", "user", "assistant", "tool", "assistant", "user"]
    assert example["src_messages"] == [turn(role, str(n)) for n, role in enumerate(roles)]
    assert example["src"] == "0\n1\n2\n3\n4\n5" and example["refs"] == ["6"]


@pytest.mark.parametrize("content", [{"content": None}, {}], ids=["null", "absent"])
def test_a_tool_call_needs_no_content(content):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]
    call = {"role": "assistant", "tool_calls": calls} | content
    example = read_chat(
        {"messages": [turn("user", "a", tool_calls=None), call, turn("tool", "5"), turn("assistant", "b")]}
    )
    assert example["src_messages"] == [turn("user", "a"), turn("assistant", "", tool_calls=calls), turn("tool", "5")]
    assert example["refs"] == ["b"]


def test_a_content_in_parts_is_their_text():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    example = read_chat({"messages": [turn("user", parts), turn("assistant", parts[:1])]})
    assert (example["src"], example["src_messages"], example["refs"]) == ("a\nb", [turn("user", parts)], ["a"])


def test_a_last_assistant_message_is_the_reply_and_never_part_of_the_input(capsys):
    chat = [turn("user", "a"), turn("assistant", "b")]
    assert read_chat({"messages": chat})["refs"] == ["b"]
    example = read_chat({"messages": chat, "answer": "c"})
    assert (example["src_messages"], example["refs"]) == (chat[:1], ["c"])
    assert read_chat({"messages": chat}, need_output=False)["src_messages"] == chat[:1]
    assert "last reply in 2 chats" in capsys.readouterr().out
    with pytest.raises(NoOutputs):
        read_chat({"messages": chat[:1]})


def test_in_a_column_called_prompt_it_is_a_prefill():
    chat = [turn("user", "a"), turn("assistant", "<think>")]
    assert read_chat({"prompt": chat}, need_output=False)["src_messages"] == chat
    example = read_chat({"prompt": chat, "completion": [turn("assistant", "b")]})
    assert (example["src_messages"], example["refs"]) == (chat, ["b"])
    with pytest.raises(NoOutputs):
        read_chat({"prompt": chat})


def test_a_cell_holds_a_chat_only_if_its_objects_are_messages():
    chat = [turn("user", "a"), turn("assistant", "b")]
    assert read({"a.csv": f'messages\n"{chat}"\n'}) == [("a", "b")]
    assert read({"a.csv": "src,refs\n[{'x': 1}],b\n"}) == [("[{'x': 1}]", "b")]


@pytest.mark.parametrize(
    "chat",
    [[{"role": "user"}], [{"content": "a"}], [turn(None, "a")], [turn("user", "a"), "b"], [turn("assistant", "a")]],
)
def test_a_bad_chat_is_named_by_its_line(chat):
    with pytest.raises(InputError, match=r"line 1: expected .* messages"):
        read_chat({"messages": chat, "answer": "b"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.src": "1\n2\n", "a.tgt": "1\n"}, "has 2 lines and .* has 1"),
        ({"a.src": "1\n"}, "no a.tgt beside it"),
        ({"a.src": "\n", "a.tgt": "\n"}, "no examples"),
        ({"a.jsonl": '{"src": "x", "refs": []}\n{"refs": []}'}, "line 2: it lacks 'src'"),
        ({"a.jsonl": '{"src": ["x"], "refs": []}'}, 'line 1: "src" must be a string'),
        ({"a.json": "[1]"}, "record 1: expected an object"),
        ({"a.txt": "1\t2\ta\tb\t0\n1\t2\ta\n"}, "line 2: expected CodeNN's"),
        ({"a.tsv": "english\tgerman\nA dog\tEin Hund\n"}, "--fields src=COLUMN refs=COLUMN(?s:.*)german: 'Ein Hund'"),
        ({"a.csv": "context,question,answer\na,b,c\n"}, "input is context or question"),
    ],
)
def test_a_bad_file_is_named(files, message):
    with pytest.raises(InputError, match=message):
        read(files)


@pytest.mark.parametrize("need_output", [True, False])
@pytest.mark.parametrize("origin", ["source", "src", "Source"])
@pytest.mark.parametrize("column", ["problem", "question", "body", "messages"])
def test_a_column_that_says_where_a_row_came_from_never_becomes_the_input(origin, column, need_output):
    question = "what is 1 plus 2?"
    row = {origin: "olympiads", column: [turn("user", question)] if column == "messages" else question, "answer": "3"}
    write_jsonl(Path("a.jsonl"), [row])
    if column == "body":
        with pytest.raises(InputError, match=rf"--fields src=COLUMN(?s:.*){origin}: 'olympiads'\n  {column}: "):
            PairReader(need_output=need_output).read_examples("a.jsonl")
    else:
        assert PairReader(need_output=need_output).read_examples("a.jsonl")[0]["src"] == question
    assert PairReader((f"src={column}",), need_output).read_examples("a.jsonl")[0]["src"] == question


@pytest.mark.parametrize(
    "row",
    [
        {"source": "ein Hund", "target": "a rather small dog", "domain": "pets", "id": "a-long-identifier"},
        {"src": "ein Hund", "refs": ["a dog"], "text": "an earlier run's prediction"},
    ],
)
@pytest.mark.parametrize("need_output", [True, False])
def test_a_source_column_is_the_input_where_it_is_the_one_candidate(row, need_output):
    write_jsonl(Path("a.jsonl"), [row])
    assert PairReader(need_output=need_output).read_examples("a.jsonl")[0]["src"] == "ein Hund"
