"""Every template that `trl` ships gives the right labels, or a refusal that names the cause."""

import re
from collections import Counter
from datetime import date
from functools import cache
from pathlib import Path

import pytest

import samplewise as sw
from samplewise.integrations.huggingface import Chat, Encoder

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
FOLDER = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<\|[^<>\s'\"]+?\|?>|<[^<>\s'\"]+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": CITY}}]
CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
ASK, ANSWER = say("user", "Is water wet?"), say("assistant", "Certainly.")
CHATS = {
    "plain": [ASK, ANSWER],
    "system": [say("system", "Be brief."), ASK, ANSWER],
    "turns": [ASK, ANSWER, say("user", "And sand?"), say("assistant", "Rarely.")],
    "tool": [ASK, say("assistant", "", tool_calls=[CALL]), say("tool", "drizzle"), ANSWER],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "Pondering"}],
}
GIVEN, LEARNED = ["Is water wet?", "Be brief.", "And sand?", "drizzle"], ["Certainly.", "Rarely.", "Oslo", "Pondering"]


@cache
def tokenizer_of(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    rules = tokenizers.Tokenizer(tokenizers.models.BPE({each: number for number, each in enumerate(alphabet)}, []))
    rules.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    rules.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=rules, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(sorted({*SPECIAL.findall(source), "<|user|>"}), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def laid_out(name, kind):
    """Return the text before each stretch that is scored, and that stretch."""
    encoder = Encoder(tokenizer := tokenizer_of(name))
    documents = encoder.chat(Chat.of([], CHATS[kind], {"tools": TOOLS if kind == "tool" else None}))
    for document, (tokens, is_scored) in zip(documents, encoder.encode(documents), strict=True):
        assert tokenizer.decode(tokens[is_scored]) == "".join(document.text[slice(*each)] for each in document.answers)
    turns = [(each.text[:start], each.text[start:stop]) for each in documents for start, stop in each.answers]
    stops = (*tokenizer.convert_ids_to_tokens([*encoder.stops]),)
    assert all(answer.rstrip().endswith(stops) for _, answer in turns)
    return turns


@cache
def outcome(name, kind):
    try:
        turns = laid_out(name, kind)
    except sw.UserError as error:
        assert re.search("the chat template (fails|leaves out|asks for)", str(error)), error
        return "refused"
    learned, said = "".join(answer for _, answer in turns), str(CHATS[kind])
    assert all(learned.count(text) == (text in said) for text in LEARNED), turns
    assert all(text not in learned and (text in turns[-1][0]) == (text in said) for text in GIVEN), turns
    if kind in ("tool", "reasoning") or "idefics" in name or "llava" in name or "smolvlm" in name:
        return "right"
    render = tokenizer_of(name).apply_chat_template
    asked = render(CHATS[kind][:-1], add_generation_prompt=True, tokenize=False)
    assert turns[-1][0] == asked
    # TRL scores what the template adds to the prompt. Where that is well defined, ours is the same, up to its end.
    if not (whole := render(CHATS[kind], tokenize=False)).startswith(asked) or asked.rstrip().endswith("<think>"):
        return "right"
    ours, theirs = turns[-1][1], whole[len(asked) :]
    assert ours.startswith(theirs) or theirs.startswith(ours)
    return "as in TRL" if ours == theirs else "as in TRL, but for the end"


@pytest.mark.parametrize("kind", CHATS)
def test_every_template(kind):
    counts = Counter(outcome(name, kind) for name in NAMES)
    print(kind, dict(counts), [name for name in NAMES if outcome(name, kind) == "refused"])
    assert counts["refused"] <= {"system": 0.05, "tool": 0.4, "reasoning": 0.05}.get(kind, 0.01) * len(NAMES)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "mistral_7b_v0_3", "mistral_nemo", "gptoss", "glm4moe"]
)
def test_mainstream_templates_take_every_chat(name):
    assert "refused" not in [outcome(name, kind) for kind in CHATS]


def test_a_template_that_cannot_write_a_call_says_so():
    with pytest.raises(sw.UserError, match="leaves out the tool"):
        laid_out("smollm2", "tool")


def test_reasoning_is_kept_where_the_template_would_cut_it():
    [(asked, answer)] = laid_out("deepseek_r1_distill", "reasoning")
    assert (asked + answer).count("<think>") == 1 and answer.startswith("Pondering\n</think>\n\nCertainly.")


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "smollm3"])
def test_the_date_is_the_runs_own(name):
    [document] = Encoder(tokenizer_of(name), today=date(2001, 2, 3)).chat(Chat(CHATS["plain"]))
    assert "2001" in document.text


def test_a_role_may_be_typed_with_spaces_but_not_left_empty():
    asked = {"role": "user", "content": "Hi"}
    assert Chat.of([], [asked, {"role": " Assistant ", "content": "Ho"}]).messages[1]["role"] == "assistant"
    with pytest.raises(sw.UserError, match="lacks a role"):
        Chat.of([], [asked, {"role": " ", "content": "Ho"}])
