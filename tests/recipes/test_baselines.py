"""The baselines that `eval` prints, against answers that are known."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from samplewise.formats.image.labelled import LabelledImages
from samplewise.formats.language.lines import Line
from samplewise.formats.language.songs import Song
from samplewise.recipes._shared.pixel_models import gaussian_samples, simple_classifiers
from samplewise.recipes._shared.text.ngrams import kneser_ney_loss
from samplewise.recipes.flow.mixture import mixtures
from samplewise.recipes.lyrics.rules import rule_scores
from samplewise.recipes.transformer.memory import recalled
from tests.recipes.tiny import flow
from tests.support import cli


@pytest.mark.parametrize("context", [[0, 1], [3, 3], [4, 0]])
def test_kneser_ney_sums_to_one_after_any_context(context):
    text = np.random.default_rng(0).choice(4, 300, p=[0.6, 0.3, 0.08, 0.02])

    def total_loss(tokens):
        return kneser_ney_loss(text, np.array(tokens), size=5, order=3) * (len(tokens) - 1)

    assert sum(math.exp(total_loss(context) - total_loss([*context, last])) for last in range(5)) == pytest.approx(1)


def test_kneser_ney_reaches_the_entropy_of_a_markov_chain():
    text = np.random.default_rng(0).integers(1, 3, 6000).cumsum() % 7
    assert kneser_ney_loss(text[:5000], text[5000:], size=7, order=3) == pytest.approx(math.log(2), abs=0.02)


def test_the_mixture_reaches_the_entropy_of_two_clusters():
    training, test = (torch.tensor(flow.two_clusters(600, seed)) for seed in range(2))
    entropy = math.log(2) + math.log(2 * math.pi * math.e * 20)
    one, two, _, _ = (-float(mixture.log_density(test).mean()) for mixture, _ in mixtures(training))
    assert two == pytest.approx(entropy, abs=0.1) and one > entropy + 0.5


def images(pixels):
    return LabelledImages(pixels.astype(np.float32), np.arange(len(pixels)), np.full(len(pixels), ""), "")


def test_both_classifiers_tell_classes_that_no_line_separates():
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (400, 2))
    pixels, classes = (
        signs.repeat(2, axis=1).reshape(-1, 1, 2, 2) + random.normal(0, 0.1, (400, 1, 2, 2)),
        signs.prod(1) > 0,
    )
    guesses = simple_classifiers(images(pixels[:300]), classes[:300].astype(np.int64), images(pixels[300:]))
    assert [(each == classes[300:]).all() for each in guesses.values()] == [True, True]


def test_gaussian_samples_have_the_covariance_of_the_images():
    pixels = 5 + np.random.default_rng(0).normal(size=(500, 2)) @ [[1, 0.5], [0, 1]]
    drawn = gaussian_samples(images(pixels.reshape(-1, 1, 1, 2)), 20_000).flatten(1).numpy()
    np.testing.assert_allclose(np.cov(drawn.T), np.cov(pixels.T), atol=0.05)
    np.testing.assert_allclose(drawn.mean(0), pixels.mean(0), atol=0.05)


def test_the_memory_answers_with_the_nearest_sources_target():
    pairs = [(Line("", 1, source), Line("", 1, source.upper())) for source in ("a red cat", "the old dog", "cat")]
    assert recalled(pairs, ["the new dog", "red cat"], str.split) == ["THE OLD DOG", "A RED CAT"]


def test_the_rules_for_stanzas():
    scores = rule_scores([Song("", "a\nb\nc\nd\ne.\n\nf.\ng\nh\ni\nj."), Song("", "one line")])
    assert [each["f1"] for each in scores.values()] == [2 / 3, 0, 1]


def test_a_baseline_is_fitted_to_the_training_data_wherever_the_scored_data_lie(tmp_path):
    (flags, [other]), run = flow.make(tmp_path), tmp_path / "run"
    cli("train", "flow", *flags, "--run", run, "--until", "1 step")

    def baseline(*more):
        return json.loads(cli("eval", run, "--json", *more).out).get("baseline_nll")

    own, elsewhere = baseline(), baseline("--data", other)
    assert 5 < own < 8 and 5 < elsewhere < 8 and own != elsewhere
    assert baseline("--data", shutil.move(flags[1], tmp_path / "moved.csv")) == own
    assert "there is no trained baseline" in cli("eval", run, "--data", other).err
