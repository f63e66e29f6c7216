"""`--optimizer` and `--preset`."""

import copy
import dataclasses
import tomllib
import typing

import pytest
import torch

import samplewise as sw
from samplewise.cli import config
from samplewise.cli.loading import load_recipe
from samplewise.recipes import word_lm
from samplewise.recipes._shared.learners import RATES, OptimizerName, build_learner
from samplewise.recipes._shared.text.training import learning_rate
from tests.recipes import tiny
from tests.support import assert_same, cli, weights_of


def stepped(name, **options):
    """Return how one update moves two weights of 1, whose mean gradient over 4 samples is (3, 4)."""
    model = torch.nn.Embedding.from_pretrained(torch.ones(1, 2).double(), freeze=False, sparse="adam" not in name)
    learner = build_learner(name, [{"params": [model.weight], "weight_decay": 0.5}], peak=0.1, **options)
    trainer = sw.Trainer(model, lambda model, rows: model(rows) @ torch.tensor([3.0, 4.0]).double(), learner)
    trainer.step(torch.zeros(4, dtype=torch.long))
    return (1 - model.weight.detach()[0]).tolist()


@pytest.mark.parametrize("name", typing.get_args(OptimizerName))
def test_every_rule_descends_and_has_a_rate(name):
    assert min(stepped(name, clip=sw.GlobalNorm(1.0))) > 0 and (name in RATES or name in ("adam", "adamw"))


def test_rates_clipping_and_decay_mean_what_the_manual_says():
    assert stepped("sgd", lr=sw.constant(0.2), clip=sw.GlobalNorm(1.0)) == pytest.approx([0.12, 0.16])
    assert stepped("cntk-sgd", lr=sw.constant(0.2), clip=sw.GlobalNorm(3.5)) == pytest.approx([1.2, 1.4])
    assert stepped("adam") == pytest.approx([0.1, 0.1]) and stepped("adamw") == pytest.approx([0.15, 0.15])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("adamw", 0.005, True)),
        ("--optimizer adadelta", ("adadelta", 1, True)),
        ("--optimizer adadelta --lr 0.005", ("adadelta", 0.005, True)),
        ("--preset cntk", ("cntk-momentum", 0.002, False)),
        ("--preset cntk --lr=0.005 --tied", ("cntk-momentum", 0.005, True)),
        ("--preset zaremba-medium --optimizer sgd", ("sgd", 35, False)),
        ("--preset zaremba-medium --optimizer adamw", ("adamw", 0.005, False)),
    ],
)
def test_what_was_given_beats_a_preset_even_if_it_is_the_usual_default(flags, expected, tmp_path):
    settings = config.parse_flags(word_lm.Settings, {}, flags.split(), "")
    assert (settings.optimizer, settings.lr, settings.tied) == expected
    saved = config.values_from(tomllib.loads(config.to_toml("", settings)), word_lm.Settings, tmp_path)
    assert word_lm.Settings(**saved) == dataclasses.replace(settings) == copy.deepcopy(settings) == settings


def test_zarembas_rate_falls_from_the_seventh_epoch():
    rate = learning_rate(word_lm.Settings(preset="zaremba-medium"))
    assert [rate(sw.Clock(epochs=epochs)) / 35 for epochs in (0, 5.9, 6, 7.5)] == pytest.approx([1, 1, 0.8, 0.64])


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        *((name, "cntk") for name in ("word-lm", "char-lm", "gan", "ppo", "flow")),
        ("word-lm", "zaremba-medium"),
        ("word-lm", "small"),
    ],
)
def test_a_preset_brings_its_learner_and_resumes(name, preset, tmp_path):
    train = ["train", name, *tiny.make(name, tmp_path)[0], "--preset", preset, "--run"]
    cli(*train, tmp_path / "whole", "--until", "6 steps")
    for until in ("3 steps", "6 steps"):
        cli(*train, tmp_path / "halves", "--until", until)
    cli(*train, tmp_path / "other", "--until", "6 steps", "--optimizer", "adagrad")
    whole, other = weights_of(tmp_path / "whole"), weights_of(tmp_path / "other")
    assert_same(weights_of(tmp_path / "halves"), whole)
    assert not all(map(torch.equal, whole.values(), other.values()))
    saved = tomllib.loads((tmp_path / "whole" / "config.toml").read_text())
    assert saved["optimizer"] == load_recipe(name).Settings.presets[preset]["optimizer"]


@pytest.mark.parametrize(
    ("name", "default"),
    [
        *((name, "adam") for name in ("image", "acoustic", "speech-speaker", "forecast")),
        *((name, "adamw") for name in ("transcribe", "video", "group-activity")),
        ("basecaller", "muon"),
    ],
)
def test_the_rule_that_is_named_trains(name, default, tmp_path):
    assert load_recipe(name).Settings().optimizer == default
    train = ["train", name, *tiny.make(name, tmp_path)[0], "--until", "2 steps", "--lr", 0.001, "--optimizer"]
    for rule in ("adagrad", "cntk-adam"):
        cli(*train, rule, "--run", tmp_path / rule)
    assert not all(map(torch.equal, *(weights_of(tmp_path / rule).values() for rule in ("adagrad", "cntk-adam"))))
