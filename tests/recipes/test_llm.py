import json
import math
import re
import shutil
from datetime import date, datetime
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import samplewise as sw
from samplewise.integrations.huggingface import Chat, Encoder
from samplewise.recipes._shared.language import loading
from tests.integrations.hub import GPT2, tokenizer_of
from tests.recipes.tiny.llm import ANIMALS, SMALL, chats, save_model, write_rows
from tests.support import assert_same_bits, cli, logged, weights_of

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

STORY = "".join(f"the {animal} says? {sound}\n" for animal, sound in ANIMALS.items()) * 10


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), hidden_size=32)


@pytest.fixture(autouse=True)
def _data_nearby(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "story.txt").write_text(STORY)
    write_rows(tmp_path / "chats.jsonl", ({"messages": messages} for messages in chats(60)))


def train(model, *flags, run="run", status=0):
    return cli("train", "llm", "--model", model, *SMALL, *flags, "--run", run, status=status)


def scores(*flags, run="run"):
    return json.loads(cli("eval", run, "--json", *flags).out)


@torch.no_grad()
def perplexity(model, tokens, length):
    """By transformers alone, on consecutive windows."""
    windows = (torch.tensor(tokens[start : start + length + 1]) for start in range(0, len(tokens) - 1, length))
    nats = sum(F.cross_entropy(model(each[None, :-1]).logits[0], each[1:], reduction="sum") for each in windows)
    return math.exp(nats / (len(tokens) - 1))


def test_lora_on_distilgpt2_and_what_transformers_and_peft_make_of_the_export():
    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer_of(GPT2).save_pretrained("gpt2")
    load(GPT2, n_layer=1).save_pretrained("gpt2")
    flags = ["--lora", 4, "--batch", 1, "--max-length", 24, "--until", "3 steps", "--lr", 0.003, "--precision", "fp32"]
    train("gpt2", "--data", "story.txt", *flags)
    metrics = scores()
    assert metrics["perplexity"] < 0.75 * metrics["baseline_perplexity"]

    cli("export", "run", "--out", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokens = tokenizer(STORY[int(0.9 * len(STORY)) :] + tokenizer.eos_token).input_ids
    assert tokenizer.chat_template is None
    assert perplexity(load("gpt2"), tokens, 24) == pytest.approx(metrics["baseline_perplexity"], rel=1e-4)
    for model in (load("out"), peft.PeftModel.from_pretrained(load("gpt2"), "out/adapter")):
        assert perplexity(model, tokens, 24) == pytest.approx(metrics["perplexity"], rel=1e-4)


def test_a_model_from_scratch_learns_to_answer_and_so_does_its_export(llama, tmp_path):
    shutil.copytree(llama, "design", ignore=shutil.ignore_patterns("*.safetensors"))
    said = train("design", "--data", "chats.jsonl", "--from-scratch", "--schedule", "250 steps", "--lr", 0.01,
                 "--validate-every", "125 steps").err  # fmt: skip
    assert "chats" in said and "tokens in the loss" in said
    metrics = scores()
    assert metrics["perplexity"] < 1.2 and metrics["baseline_perplexity"] > 200
    assert cli("predict", "run", "the cat says?", "the owl says?", "--temperature", 0).out == "meow\n\nhoo\n"
    drawn = [
        cli("predict", "run", "the", "--plain", "--temperature", 3, "--length", 9, "--seed", s).out for s in (0, 0, 1)
    ]
    assert drawn[0] == drawn[1] != drawn[2] and drawn[0].startswith("the")

    cli("export", "run")
    chat = transformers.pipeline("text-generation", str(tmp_path / "run/export"))
    [result] = chat([{"role": "user", "content": "the dog says?"}], do_sample=False, max_new_tokens=9)
    assert result["generated_text"][-1]["content"].strip() == "woof"


def test_a_chats_score_does_not_depend_on_its_neighbours_in_the_window(llama):
    losses = {}
    for flag in ("--separate-documents", "--no-separate-documents"):
        for length in (64, 128):
            run = f"run{flag}{length}"
            train(llama, "--data", "chats.jsonl", flag, "--max-length", length, "--lr", 0, "--until", "1 step", run=run)
            losses[flag, length] = scores("--split", "train", run=run)["loss"]
    assert losses["--separate-documents", 64] == pytest.approx(losses["--separate-documents", 128], rel=1e-6)
    assert losses["--no-separate-documents", 64] != pytest.approx(losses["--no-separate-documents", 128], rel=1e-6)


@pytest.mark.parametrize("architecture", ["bloom", "mamba"])
def test_examples_never_see_each_other(architecture):
    model, losses = save_model(architecture, architecture, initializer_range=0.5), []
    for length in (64, 128):
        train(
            model,
            "--data",
            "chats.jsonl",
            "--lora",
            2,
            "--max-length",
            length,
            "--lr",
            0,
            "--until",
            "1 step",
            run=f"{length}",
        )
        losses.append(scores("--split", "train", run=f"{length}")["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_run_that_stored_no_date_gets_the_day_on_which_it_began(llama, monkeypatch):
    class Then(date):
        today = classmethod(lambda cls: cls(2020, 5, 17))

    Path("dated.jinja").write_text("{{ strftime_now('%d') }}" + loading.PLAIN_CHAT)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "date", Then)
        train(llama, "--data", "chats.jsonl", "--chat-template", "dated.jinja", "--until", "1 step")
    facts = json.loads(Path("run/facts.json").read_text())
    assert facts.pop("date") == "2020-05-17"
    Path("run/facts.json").write_text(json.dumps(facts))
    [events] = Path("run/tensorboard").iterdir()
    events.rename(
        events.with_name(f"events.out.tfevents.{int(datetime(2020, 5, 17, 12).timestamp())}.samplewise-00000")
    )
    assert scores("--split", "validation")["loss"] == logged("run")[-1]["metrics"]["loss"]


def test_a_dry_run_shows_the_trained_tokens_and_writes_no_run(llama, tmp_path):
    shown = train(llama, "--data", "chats.jsonl", "--dry-run").out
    assert re.search(r"<s>User: the \w+ says\?\nAssistant:\[\[ \w+</s>\]\]", shown) and not (tmp_path / "run").exists()


def exported_loss(folder):
    """By transformers alone, on the chats that `eval --data chats.jsonl` scores."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(folder))
    rows = encoder.encode([document for each in chats(60) for document in encoder.chat(Chat.of([], each))])
    batch = sw.pad(0, -100)([{name: torch.tensor(each) for name, each in row.as_example().items()} for row in rows])
    return model(**batch).loss.item()


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("llama", ["--lora-targets", "q_proj", "lm_head", "--lora-alpha", 3]),
        ("llama", ["--train-embeddings"]),
        ("llama", ["--special-tokens", "meow", "<new>"]),
        ("gpt2", ["--special-tokens", "says?"]),
        ("llama", ["--quantize", 4]),
        ("llama", ["--quantize", 8]),
        ("mixtral", []),
    ],
)
def test_the_export_is_the_trained_model(architecture, flags):
    sizes = {"hidden_size": 64, "intermediate_size": 64} if "--quantize" in flags else {}
    model = save_model("model", architecture, tie_word_embeddings="--quantize" not in flags, **sizes)
    whole = ["--validation-share", 0, "--test-share", 0, "--precision", "fp32", "--lr", 0.02, "--schedule", "6 steps"]
    for until in ("3 steps", "6 steps"):
        train(model, "--data", "chats.jsonl", "--lora", 2, *whole, *flags, "--until", until)
    metrics = scores("--split", "train")
    cli("export", "run")
    assert metrics["perplexity"] < 0.99 * metrics["baseline_perplexity"]
    assert exported_loss("run/export") == pytest.approx(metrics["loss"], rel=1e-3 if 8 in flags else 1e-5)
    assert "library_name: transformers" in Path("run/export/README.md").read_text()


def test_an_export_keeps_bfloat16_unless_that_loses_what_was_learned(llama):
    shutil.copytree(llama, "narrow")
    transformers.AutoModelForCausalLM.from_pretrained(llama).bfloat16().save_pretrained("narrow")
    for rate, dtype in (1e-4, torch.float32), (0.2, torch.bfloat16):
        train("narrow", "--data", "story.txt", "--until", "2 steps", "--lr", rate, run=f"{rate}")
        cli("export", rate)
        assert transformers.AutoConfig.from_pretrained(f"{rate}/export").dtype == dtype


def test_the_export_of_a_bfloat16_run_does_not_round_what_was_frozen(llama):
    train(llama, "--data", "story.txt", "--lora", 2, "--until", "2 steps", "--precision", "bf16")
    cli("export", "run")
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (llama, "run/export"))
    assert torch.equal(after.get_input_embeddings().weight, before.get_input_embeddings().weight)


@pytest.mark.parametrize(("trained", "scored"), [("bf16", "fp32"), ("fp32", "bf16")])
def test_a_lora_run_knows_its_base_in_another_precision(llama, trained, scored):
    train(llama, "--data", "story.txt", "--lora", 2, "--until", "2 steps", "--precision", trained)
    assert scores("--precision", scored)["loss"] == pytest.approx(scores()["loss"], rel=0.01)


def test_a_lora_run_stores_its_base_only_if_asked(llama):
    for run, flags in {"small": [], "whole": ["--keep-base"]}.items():
        train(llama, "--data", "story.txt", "--lora", 2, "--until", "2 steps", *flags, run=run)
    small, whole = weights_of("small"), weights_of("whole")
    assert all("lora_" in name for name in small) and len(whole) > len(small)
    assert_same_bits(small, {name: whole[name] for name in small})


def test_init_from_takes_adapters_and_never_the_base(llama):
    flags = ["--data", "story.txt", "--until", "2 steps"]
    train(llama, *flags, "--lora", 2, "--lr", 0.01, "--keep-base", run="first")
    cli("export", "first")
    cli("train", "llm", *SMALL, *flags, "--init-from", "first", "--lr", 0, "--run", "inherited")
    train(llama, *flags, "--lora", 2, "--init-from", "first/export/adapter", "--lr", 0, run="peft")
    assert scores(run="inherited")["loss"] == scores(run="peft")["loss"] == scores(run="first")["loss"]
    other = save_model("other", hidden_size=32, initializer_range=0.5)
    assert "leave out --model" in train(other, *flags, "--init-from", "first", status=2).err
    train(other, *flags, "--lora", 2, "--init-from", "first/export/adapter", "--lr", 0, run="moved")
    assert str(llama.parent) not in Path("first/export/adapter/adapter_config.json").read_text()
    assert scores(run="moved")["loss"] > scores(run="first")["loss"] + 1
    assert "of rank 2" in train(llama, *flags, "--lora", 4, "--init-from", "first", status=2).err


def test_a_student_comes_closer_to_its_teacher(llama):
    teacher = save_model("teacher", hidden_size=32, initializer_range=0.2)
    flags = ["--teacher", teacher, "--teacher-weight", 1, "--lr", 0.01, "--schedule", "60 steps"]
    train(llama, "--data", "story.txt", *flags, "--validate-every", "2 steps")
    first, *_, last = (line["metrics"] for line in logged("run") if line["split"] == "validation")
    assert last["loss"] == last["divergence"] < 0.8 * first["divergence"]


def test_data_of_one_batch_are_learnt_from(llama):
    train(llama, "--data", "story.txt", "--batch", 100, "--schedule", "1 epoch", "--warmup", "3%")
    metrics = scores()
    assert logged("run")[-1]["clock"]["steps"] == 1 and metrics["perplexity"] < metrics["baseline_perplexity"]


def test_sources_mix_by_weight(llama):
    def scored_tokens(*weights):
        run = "-".join(map(str, weights))
        train(llama, "--data", "story.txt", "chats.jsonl", "--weights", *weights, "--until", "4 steps", run=run)
        return logged(run)[-1]["clock"]["samples"]

    # All the tokens of prose count, and only a few of chats.
    assert scored_tokens(3, 1) > 1.5 * scored_tokens(1, 3)


def test_micro_batches_and_activation_checkpointing_change_no_weight(llama):
    flags = ["--data", "story.txt", "chats.jsonl", "--lora", 2, "--until", "3 steps"]
    train(llama, *flags, run="whole")
    train(llama, *flags, "--activation-checkpointing", run="again")
    assert_same_bits(weights_of("again"), weights_of("whole"))
    for size in (1, 4):  # the default precision depends on the processor
        train(llama, *flags, "--precision", "fp32", "--micro-batch", size, run=f"by {size}")
    torch.testing.assert_close(weights_of("by 1"), weights_of("by 4"), rtol=0, atol=1e-5)


def test_what_eval_scores(llama, tmp_path):
    for part, count in {"train": 20, "valid": 5, "test": 7}.items():
        write_rows(
            tmp_path / "set" / f"{part}.jsonl", ({"messages": messages, "system": part} for messages in chats(count))
        )
    train(llama, "--data", "set", "--until", "1 step")
    assert scores("--split", "validation")["loss"] == logged("run")[-1]["metrics"]["loss"]
    assert scores() == scores("--data", "set/test.jsonl") != scores("--split", "train")
    Path("grown.jsonl").write_text(Path("set/train.jsonl").read_text() + Path("set/test.jsonl").read_text())
    assert "was trained on, so its score would be too good" in cli("eval", "run", "--data", "grown.jsonl", status=2).err

    train(llama, "--data", "story.txt", "--until", "1 step", run="story")
    shutil.copy("story.txt", "copy.txt")
    assert scores("--data", "copy.txt", run="story") == scores(run="story")
    (tmp_path / "story.txt").write_text(STORY.upper())
    assert "is not what story was trained on" in cli("eval", "story", status=2).err
    assert "was trained on other data" in train(llama, "--until", "2 steps", run="story", status=2).err


def test_the_starting_model_may_move_but_not_change(llama):
    shutil.copytree(llama, "here")
    train("here", "--data", "story.txt", "--lora", 2, "--until", "1 step")
    before = scores()
    shutil.move("here", "there")
    assert "is not a folder; give --model" in cli("eval", "run", status=2).err
    assert scores("--model", "there") == before
    assert "is not the model that run started from" in cli("eval", "run", "--model", save_model("other"), status=2).err


def test_a_models_own_code_is_never_run(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "no-such-attention"}))
    train(folder, "--data", "story.txt", "--until", "1 step")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert (
        "needs code of its own, which is never run" in train(folder, "--data", "story.txt", run="other", status=2).err
    )
    assert not (tmp_path / "ran").exists()


def test_no_kernels_from_the_hub_replace_its_layers(llama, monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: pytest.fail("it would on a GPU"))
    train(llama, "--data", "story.txt", "--until", "1 step")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "this recipe needs text"),
        (["--data", "story.txt", "--weights", 1, 2], "2 numbers for 1 sources"),
        (["--data", "story.txt", "--max-length", 5000], "give at most 2048"),
        (["--data", "story.txt", "--lora", 2, "--from-scratch"], "would freeze the random weights"),
        (["--data", "story.txt", "--lora", 2, "--lora-targets", "qproj"], "did you mean 'q_proj'"),
        (["--data", "chats.jsonl", "--columns", "body"], "has messages, and no body"),
        (["--data", "story.txt", "--cache", "chats.jsonl"], "choose another folder with --cache"),
        (["--data", "story.txt", "--model", "."], "cannot be loaded"),
    ],
)
def test_mistakes(llama, flags, message, tmp_path):
    assert message in train(llama, *flags, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("config", [transformers.BertConfig(), transformers.T5Config()], ids=["bert", "t5"])
def test_a_model_that_is_not_causal_is_refused(config):
    config.save_pretrained("model")
    assert "not a causal language model" in train("model", "--data", "story.txt", status=2).err
