"""The examples that fine-tune real models, which are cut down or mostly frozen here."""

import contextlib
import json
import runpy
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import samplewise as sw
from tests.integrations.hub import BERT, GPT2, T5, tokenizer_of
from tests.parallel.forks import on_workers
from tests.support import ROOT, logged

transformers = pytest.importorskip("transformers")

LINES = [f"It rained{' and rained' * (number % 3)}." for number in range(8)]
PAIRS = [("The dog runs.", "Der Hund läuft schnell."), ("It is good.", "Es ist gut.")]
REVIEWS = [("A fine film.", 1), ("Dull.", 0), ("I loved it.", 1), ("A waste of time.", 0), ("Superb!", 1), ("Bad.", 0)]


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, *arguments, head, micro_size, trained="", **config):
    """Run an example with another config and micro-batch, training only some weights. Return its variables."""
    kind, batches = getattr(transformers, f"AutoModelFor{head}"), sw.Batches

    def smaller(name, load=kind.from_pretrained, **given):
        model = load(name, **given | config)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = trained in name
        return model

    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.object(kind, "from_pretrained", smaller),
        mock.patch.object(sw, "Batches", lambda rows, **sizes: batches(rows, **sizes | {"micro_size": micro_size})),
    ):
        return runpy.run_path(str(ROOT / "examples" / name))


def write_table(path, rows):
    path.write_text("".join(f"{first}\t{second}\n" for first, second in rows), encoding="utf-8")
    return path


def test_lora_takes_few_lines_and_gives_one_adapter_for_any_micro_batch(tmp_path):
    assert len([line for line in (ROOT / "examples/lora.py").read_text().splitlines() if line]) <= 17
    tokenizer_of(GPT2)
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    config, adapters = {"n_layer": 1, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}, []
    for size in (8, 3):
        (tmp_path / str(size)).mkdir()
        with contextlib.chdir(tmp_path / str(size)):
            run("lora.py", tmp_path / "lines.txt", head="CausalLM", micro_size=size, **config)
            adapters.append(load_file("runs/lora/adapter/adapter_model.safetensors"))
    whole, split = adapters
    assert len(whole) == 2
    for name, weights in whole.items():
        assert torch.dist(split[name], weights) < 1e-3 * weights.norm(), name


def test_the_reward_model_lowers_its_loss(tmp_path):
    tokenizer_of(GPT2)
    pairs = [{"question": f"{number}?", "chosen": "Yes.", "rejected": "No"} for number in range(60)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    names = run(
        "reward_model.py", "pairs.jsonl", head="SequenceClassification", micro_size=8, trained="score", n_layer=1
    )
    before = names["trainer"].evaluate(names["valid"])["loss"]
    assert names["trainer"].fit(names["train"], until="3 epochs", validation=names["valid"])["loss"] < before


def translate_and_classify(folder, pairs, reviews):
    """The learning rate is so high that each step changes the translations."""
    adamw = torch.optim.AdamW
    with contextlib.chdir(folder):
        with mock.patch.object(torch.optim, "AdamW", lambda parameters, lr: adamw(parameters, 300 * lr)):
            run("translate.py", pairs, pairs, head="Seq2SeqLM", micro_size=1, trained="decoder.block.5.layer.2")
        run(
            "classify.py",
            reviews,
            reviews,
            head="SequenceClassification",
            micro_size=2,
            trained="classifier",
            n_layers=1,
        )


def test_t5_on_bleu_and_distilbert_on_auroc_are_the_same_on_1_and_2_workers(tmp_path):
    for name in (T5, BERT):
        tokenizer_of(name)
    files = write_table(tmp_path / "pairs.tsv", PAIRS), write_table(tmp_path / "reviews.tsv", REVIEWS)
    one, two = folders = tmp_path / "one", tmp_path / "two"
    for folder in folders:
        folder.mkdir()
    translate_and_classify(one, *files)
    on_workers(2, translate_and_classify, two, *files)

    for name, metric in {"runs/translate": "generated/bleu", "runs/classify": "auroc"}.items():
        scores, others = (validated(folder / name, metric) for folder in folders)
        assert scores == others and len(set(scores.values())) > 1
        best = max(reversed(scores), key=scores.get)
        for folder in folders:
            assert json.loads((folder / name / "summary.json").read_text())["best"]["clock"]["steps"] == best
        saved, other = (load_file(folder / name / "best/model.safetensors") for folder in folders)
        assert all(torch.dist(other[key], weights) <= 1e-3 * weights.norm() for key, weights in saved.items())


def validated(run, metric):
    return {line["clock"]["steps"]: line["metrics"][metric] for line in logged(run) if metric in line["metrics"]}
