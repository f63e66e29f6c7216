"""From files to windows: nothing is lost, and only the right tokens count."""

import gzip
import json
import random
from pathlib import Path

import fsspec
import numpy as np
import pytest

import samplewise as sw
from samplewise.formats import policy
from samplewise.integrations.huggingface import Encoder
from samplewise.recipes._shared.language.loading import PLAIN_CHAT
from samplewise.recipes._shared.language.rows import files_of
from samplewise.recipes.llm import examples
from samplewise.recipes.llm.cache import TokenCache
from samplewise.recipes.llm.windows import collate, documents_in
from tests.formats.table_files import save_table
from tests.integrations.hub import GPT2, tokenizer_of
from tests.recipes.tiny.llm import chats, write_rows

pytest.importorskip("transformers")

END = "<|endoftext|>"
CHATML = (
    "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@pytest.fixture
def tokenizer(monkeypatch):
    monkeypatch.setattr(tokenizer_of(GPT2), "chat_template", PLAIN_CHAT)
    return tokenizer_of(GPT2)


@pytest.fixture
def parts_of(tokenizer, tmp_path):
    def parts_of(file, *shares, length=32, columns=(), longest=1024):
        reader = examples.Reader(Encoder(tokenizer), tuple(columns), longest, len(tokenizer))
        return TokenCache(tmp_path / "cache", reader, length).parts([file], shares or (0.0, 0.0))

    return parts_of


@pytest.fixture
def read(tokenizer, parts_of):
    """Return each document that the model sees, with the runs of tokens that it learns to predict in brackets."""

    def read(file, length=64, **options):
        part = parts_of(file, length=length, **options)["train"]
        windows = sw.Tokens([part.file], part.length)
        batch = collate([windows[index] for index in range(len(windows))], separate=True)
        documents = []
        for tokens, targets, positions in zip(*(column.tolist() for column in batch.values()), strict=True):
            for token, target, position in zip(tokens, [-100, *targets], positions, strict=False):
                documents += [""] * (position == 0)
                assert target in (-100, token)
                text = tokenizer.decode([token])
                if target != -100:
                    documents[-1] += f"[{text}]"
                elif text != END:  # padding
                    documents[-1] += text
        return sorted(document.replace("][", "").replace(END, "$") for document in documents)

    return read


def test_prose_in_pieces_gives_the_tokens_of_each_whole_part(tokenizer, parts_of, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_PIECE", 200)
    draw = random.Random(0)
    text = "".join(draw.choices(["to be", " or", " not", ",", "\n", "\n\n", " é", "  x", " Ophelia."], k=900)) + "\n"
    (tmp_path / "play.txt.gz").write_bytes(gzip.compress(text.encode()))
    parts, low, high = parts_of(tmp_path / "play.txt.gz", 0.1, 0.2), int(0.1 * len(text)), int(0.8 * len(text))
    for name, piece in {"validation": text[:low], "train": text[low:high], "test": text[high:] + END}.items():
        windows, expected = sw.Tokens([parts[name].file], 32), tokenizer(piece, verbose=False).input_ids
        batch = collate([windows[index] for index in range(len(windows))], separate=False)
        assert batch["input_ids"].flatten().tolist()[: len(expected)] == expected
        assert batch["shift_labels"][batch["shift_labels"] != -100].tolist() == expected[1:]
        assert (parts[name].tokens, parts[name].scored) == (len(expected), len(expected) - 1)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".csv", ".csv.gz", ".parquet"])
def test_each_layout_in_each_format(read, suffix, tmp_path):
    def table(names, *rows):
        return save_table(tmp_path / f"{names[0]}{suffix}", names, rows)

    assert read(table(["id", "text"], [1, "One, two.\nThree"], [2, "# Four"])) == [
        "#[ Four$]",
        "One[, two.\nThree$]",
    ]
    assert read(table(["prompt", "completion"], ["The capital is", " Paris"])) == ["The capital is[ Paris$]"]
    assert read(table(["Q", "A"], ["Who?", "Me"]), columns=["q", "a"]) == ["Who?[Me$]"]
    messages = list(chats(3))[2]
    cell = json.dumps(messages) if ".csv" in suffix else messages
    assert read(table(["messages", "prompt"], [cell, "unused"])) == [
        "User: the cow says?\nAssistant:[ moo$]User: the owl says?\nAssistant:[ hoo$]"
    ]


@pytest.mark.parametrize(
    "text",
    [
        'Our questions\nexported,today\n\nprompt,completion\n"Who, then?",Me\n   \n',
        'prompt, completion\n"Who, then?", "Me"\n',
    ],
)
def test_a_csv_file_with_a_title_or_spaces_after_its_commas(read, tmp_path, text):
    (tmp_path / "asked.csv").write_text(text)
    assert read(tmp_path / "asked.csv") == ["Who, then?[Me$]"]


def test_a_cell_that_says_text_is_no_header(read, tmp_path):
    (tmp_path / "posts.csv").write_text("kind,body\ntext,One\nlink,Two\n")
    with pytest.raises(sw.UserError, match="line 2: the row has kind, body, and no text"):
        read(tmp_path / "posts.csv")


def test_other_ways_to_write_a_chat(read, tokenizer, tmp_path):
    tokenizer.chat_template = CHATML
    ask, answer = {"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}
    rows = [
        {
            "conversations": [
                {"from": "system", "value": "S"},
                {"from": "human", "value": "A"},
                {"from": "gpt", "value": "B"},
            ]
        },
        {"prompt": [ask, answer, ask], "completion": [answer]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "C"}]}, answer, ask]},
    ]
    assert read(write_rows(tmp_path / "chats.jsonl", rows)) == [
        "<|system|>\nS<|user|>\nA<|assistant|>\n[B$]",
        "<|user|>\nA<|assistant|>\nB<|user|>\nA<|assistant|>\n[B$]",
        "<|user|>\nC<|assistant|>\n[B$]",
    ]


def test_a_template_that_rewrites_earlier_answers_gives_a_document_for_each(read, tokenizer, tmp_path):
    tokenizer.chat_template = CHATML.replace("message.content", "message.content if loop.last else message.content[-1]")
    turns = [("user", "A"), ("assistant", "hm B"), ("user", "C"), ("assistant", "so D")]
    file = write_rows(tmp_path / "chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    assert read(file) == [
        "<|user|>\nA<|assistant|>\nB<|user|>\nC<|assistant|>\n[so D$]",
        "<|user|>\nA<|assistant|>\n[hm B$]",
    ]


def test_answers_share_a_window_with_their_questions_and_little_is_padding(read, parts_of, tmp_path, monkeypatch):
    monkeypatch.setattr("samplewise.recipes.llm.windows._POOL", 100)
    draw = random.Random(0)
    rows = [{"prompt": "a" + " b" * draw.randrange(20), "completion": " c" * draw.randint(1, 11)} for _ in range(250)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    assert read(file, length=32, longest=32) == sorted(f"{row['prompt']}[{row['completion']}$]" for row in rows)
    part = parts_of(file, longest=32)["train"]
    assert part.tokens / len(np.load(part.file)) > 0.9


def test_a_long_answer_among_texts_loses_no_token(parts_of, tmp_path):
    rows = [{"text": "a" + " b" * 40}, {"prompt": "a", "completion": " c" * 70}, {"text": "a" + " d" * 40}]
    part = parts_of(write_rows(tmp_path / "rows.jsonl", rows))["train"]
    windows = sw.Tokens([part.file], part.length)
    batch = collate([windows[index] for index in range(len(windows))], separate=True)
    assert (batch["shift_labels"] != -100).sum() == part.scored == 41 + 71 + 41
    assert part.length == 128
    with pytest.raises(sw.UserError, match="line 2: the example has 72 tokens, and the limit is 64"):
        parts_of(tmp_path / "rows.jsonl", longest=64)


def test_few_rows_still_give_every_part(parts_of, tmp_path):
    parts = parts_of(write_rows(tmp_path / "rows.jsonl", [{"text": f"a {n}"} for n in range(5)]), 0.03, 0.1)
    assert [part.examples["texts"] for part in parts.values()] == [1, 3, 1]


def test_a_rows_split_follows_from_its_question_alone(parts_of, tokenizer, tmp_path):
    def tested(name, rows):
        part = parts_of(write_rows(tmp_path / name, rows), 0.1, 0.2)["test"]
        return {tokenizer.decode(each.tokens).partition("?")[0] for each in documents_in(np.load(part.file))}

    rows = [{"prompt": f"{number}?", "completion": answer} for number in range(100) for answer in (" a", " b")]
    held_out = tested("sorted.jsonl", rows)
    assert 10 < len(held_out) < 30 and held_out == tested("other.jsonl", random.Random(0).sample(rows[::2], 100))


def test_a_prompt_is_trained_as_it_would_be_sent(read, tokenizer, tmp_path):
    rows = [{"prompt": "Wet? ", "completion": "yes"}, {"prompt": "Wa", "completion": "ter"}, {"text": f"Done.{END}"}]
    assert read(write_rows(tmp_path / "rows.jsonl", rows)) == ["Done[.$]", "Wa[ter$]", "Wet? [yes$]"]


CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALLED = '[ <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>$]'


def say(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "Add.", "input": "1 1", "output": "2", "system": "S", "history": [["A", "B"]]},
            "System: S\nUser: A\nAssistant: BUser: Add.\n1 1\nAssistant:[ 2$]",
        ),
        (
            {"messages": [say("user", "A"), say("assistant", "no", weight=0), say("user", "B"), say("assistant", "C")]},
            "User: A\nAssistant: noUser: B\nAssistant:[ C$]",
        ),
        (
            {"messages": [say("user", [{"type": "text", "value": "A"}]), say("assistant", "B", reasoning="hm")]},
            "User: A\nAssistant:[ <think>\nhm\n</think>\n\nB$]",
        ),
        (
            {
                "messages": [
                    say("user", "A"),
                    say("assistant", None, tool_calls=[{"function": CALL | {"arguments": '{"city":"Oslo"}'}}]),
                ]
            },
            f"User: A\nAssistant:{CALLED}",
        ),
        (
            {
                "conversations": [
                    {"from": a, "value": b}
                    for a, b in [
                        ("human", "A"),
                        ("function_call", json.dumps(CALL)),
                        ("observation", "dry"),
                        ("gpt", "No"),
                    ]
                ],
                "tools": '[{"name": "weather"}]',
            },
            'Tools: [{"type": "function", "function": {"name": "weather"}}]\n'
            f"User: A\nAssistant:{CALLED}Tool: dry\nAssistant:[ No$]",
        ),
    ],
    ids=["alpaca", "weight", "parts and reasoning", "openai call", "sharegpt call"],
)
def test_the_formats_that_people_have(read, tmp_path, row, expected):
    assert read(write_rows(tmp_path / "rows.jsonl", [row])) == [expected]


@pytest.mark.parametrize("form", ["parquet", "datasets", "url"])
def test_the_same_rows_teach_the_same_from_anywhere(read, form, tmp_path):
    calls = [CALL, {"name": "alarm", "arguments": {"hour": 7}}]
    rows = [{"messages": [say("user", "A"), say("assistant", "", tool_calls=[{"function": each}])]} for each in calls]
    file, source = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / f"rows.{form}"
    if form == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(rows), source
        )
    elif form == "datasets":
        pytest.importorskip("datasets").Dataset.from_list(rows).save_to_disk(source)
    else:
        fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/rows.jsonl", file.read_bytes())
        source = Path(f"memory://{tmp_path.name}/rows.jsonl")
    [found] = files_of(source, tmp_path / "cache")["all"]
    assert read(found) == read(file)


def test_tokens_are_made_again_only_for_a_change_or_for_damage(tokenizer, parts_of, tmp_path, capsys):
    def tokenizes():
        parts_of(file)
        return "tokenizing" in capsys.readouterr().err

    file = write_rows(tmp_path / "rows.jsonl", ({"messages": each} for each in chats(3)))
    assert tokenizes() and not tokenizes()
    tokens = parts_of(file)["train"].file
    tokens.write_bytes(tokens.read_bytes()[:-4])
    assert tokenizes() and not tokenizes()
    tokens.write_bytes(tokens.read_bytes()[:-40] + bytes(40))
    assert tokenizes() and not tokens.parent.stat().st_mode & 0o077
    file.write_text(file.read_text().replace("meow", "purr"))
    assert tokenizes()
    tokenizer.chat_template = CHATML
    assert tokenizes()


def test_bad_rows_are_listed_together_or_left_out(parts_of, tmp_path):
    ask = {"role": "user", "content": "A"}
    rows = {
        "has title, and no text": {"title": "a"},
        "text is 5, not text": {"text": 5},
        "completion is empty": {"prompt": "a", "completion": " "},
        "the chat has no answer": {"messages": [ask]},
        "message 2 lacks a role": {"messages": [ask, "B"]},
        "half of a surrogate pair": {"text": "\ud83d"},
        "is not a list": {"messages": ask},
    }
    file = write_rows(tmp_path / "rows.jsonl", [*rows.values(), {"text": "a b"}])
    with pytest.raises(sw.UserError, match="7 of 8 rows") as caught:
        parts_of(file)
    for number, problem in enumerate(rows, 1):
        assert any(f"rows.jsonl, line {number}" in line and problem in line for line in str(caught.value).splitlines())
    with policy.reading(skip_bad=True):
        part = parts_of(file)["train"]
    assert (part.examples, part.left_out) == ({"texts": 1}, 7)


def test_a_chat_that_the_template_refuses_is_named(tokenizer, parts_of, tmp_path):
    tokenizer.chat_template = "{% if messages | length > 2 %}{{ raise_exception('one turn') }}{% endif %}" + CHATML
    with pytest.raises(sw.UserError, match=r"line 3: the chat template fails \(one turn\)"):
        parts_of(write_rows(tmp_path / "rows.jsonl", ({"messages": each} for each in chats(4))))
