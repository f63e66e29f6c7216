import json
import shutil

import kaldi_native_io as kio
import numpy as np
import pytest
import torch

from samplewise.recipes._shared.speech.layers import pool_statistics
from samplewise.recipes.speech_speaker.verification import Trials, equal_error_rate
from tests.formats.speech_files import both_forms, kaldi_folder, read_matrices, saved, speech
from tests.recipes.tiny.speech_speaker import SMALL
from tests.support import assert_same_bits, cli, logged, weights_of

TEST = speech(9, seed=1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return both_forms(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def trained(data):
    return train(data / "kaldi", data / "run", "--beta", 1, "--schedule", "20 epochs")


def train(corpus, run, *flags):
    cli("train", "speech-speaker", "--data", corpus, "--run", run, *SMALL, *flags)
    return run


def test_it_learns_both_tasks(data, trained):
    metrics = json.loads(cli("eval", trained, "--json").out)
    assert metrics["frame_accuracy"] > 0.9 and metrics["speaker_accuracy"] == 1 and metrics["equal_error_rate"] < 0.1
    assert metrics["equal_error_rate_low"] <= metrics["equal_error_rate"] < metrics["equal_error_rate_high"]


@pytest.mark.parametrize("updates", ["joint", "alternating"])
def test_it_resumes_to_the_same_bits(data, tmp_path, updates):
    flags = ("--updates", updates, "--final-alpha", 0.1, "--until")
    whole = train(data / "htk", tmp_path / "whole", *flags, "12 steps")
    for until in ("5 steps", "12 steps"):
        parts = train(data / "htk", tmp_path / "parts", *flags, until)
    assert_same_bits(weights_of(parts), weights_of(whole))


def test_without_dropout_two_workers_give_the_weights_of_one(data, tmp_path):
    # No --micro-batch: the workers cut each batch, and pad it, differently from one alone.
    flags = ("--dropout", 0, "--precision", "fp32", "--final-alpha", 0.1, "--until", "12 steps")
    one = train(data / "kaldi", tmp_path / "one", *flags)
    two = train(data / "kaldi", tmp_path / "two", *flags, "--workers", 2)
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=1e-5)


def test_each_kind_of_update_moves_the_trunk_and_its_own_head(data, tmp_path):
    def weights(updates, steps, *flags):
        run = tmp_path / f"{updates}{len(flags)}"
        return weights_of(train(data / "kaldi", run, "--updates", updates, "--until", f"{steps} steps", *flags))

    def moved(before, after):
        return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}

    speech_side, speaker_side = {"trunk", "state_head"}, {"trunk", "speaker_frames", "embed", "speaker_head"}
    first = weights("joint", 1, "--lr", 0)
    assert moved(first, weights("speech", 3)) == speech_side
    assert moved(first, weights("speaker", 3)) == speaker_side
    assert moved(first, weights("joint", 3)) == speech_side | speaker_side
    second, third, fourth = (weights("alternating", steps) for steps in (2, 3, 4))
    assert (moved(second, third), moved(third, fourth)) == (speech_side, speaker_side)


def test_the_loss_is_alpha_times_the_frame_mean_plus_beta_times_the_utterance_mean(data, tmp_path):
    flags = ("--alpha", 2, "--final-alpha", 0.4, "--beta", 0.3, "--model", "dnn", "--until", "4 epochs")
    lines = [line for line in logged(train(data / "kaldi", tmp_path / "run", *flags)) if line["split"] == "validation"]
    for alpha, metrics in zip([1.8, 1.6, 1.4, 1.2], (line["metrics"] for line in lines), strict=True):
        assert metrics["loss"] == pytest.approx(alpha * metrics["frame_loss"] + 0.3 * metrics["speaker_loss"])


def test_it_trains_in_bf16(data, tmp_path):
    run = train(data / "kaldi", tmp_path / "run", "--precision", "bf16", "--until", "2 epochs")
    first, second = (line["metrics"]["loss"] for line in logged(run) if line["split"] == "validation")
    assert second < first


def test_pooling_ignores_padding():
    values = torch.tensor([[1.0, 3.0, torch.nan], [5.0, torch.inf, 0.0]])[..., None].requires_grad_()
    pooled = pool_statistics(values, torch.tensor([2, 1]))
    torch.testing.assert_close(pooled, torch.tensor([[2.0, 1.0], [5.0, 0.0]]), rtol=0, atol=4e-3)
    pooled.sum().backward()
    assert values.grad.isfinite().all()


def test_the_equal_error_rate():
    same = np.arange(40_000) % 4 == 0
    # Two unit normals whose means are 2 apart cross one deviation from each.
    scores = np.random.default_rng(0).normal(2.0 * same)
    assert equal_error_rate(scores, same)[0] == pytest.approx(0.1587, abs=0.005)
    assert [equal_error_rate(sign * same, same)[0] for sign in (1.0, 0.0, -1.0)] == [0, 0.5, 1]
    trials = Trials(torch.tensor([[1.0, 0], [0, 2], [3, 4]]), ["a", "b", "a"])
    assert trials.scores.tolist() == pytest.approx([0, 0.6, 0.8]) and trials.same.tolist() == [False, True, False]


@pytest.mark.parametrize(("by_speaker", "count", "each"), [(False, 4, 10), (True, 12, 5)], ids=["known", "new"])
def test_the_interval_of_an_equal_error_rate_holds_the_true_one_19_times_in_20(by_speaker, count, each):
    torch.manual_seed(0)
    voices = torch.randn(count, 8)

    def drawn(count, each):
        means = torch.randn(count, 8) if by_speaker else voices
        vectors = means.repeat(each, 1) + 0.7 * torch.randn(count * each, 8)
        return Trials(vectors, [*map(str, range(count))] * each)

    truth = (drawn(250, 4) if by_speaker else drawn(count, 250)).equal_error_rate
    samples = [drawn(count, each) for _ in range(200)]
    low, high = np.array([[*trials.interval("rate", by_speaker=by_speaker).values()] for trials in samples]).T
    assert ((low <= truth) & (truth <= high)).mean() > 0.9
    assert (high - low).mean() < 8 * np.std([trials.equal_error_rate for trials in samples])


def test_a_few_trials_without_an_error_leave_room_for_many():
    trials = Trials(torch.eye(2).repeat(10, 1), ["a", "b"] * 10)
    assert trials.interval("rate", by_speaker=False) == {"rate_low": 0, "rate_high": pytest.approx(0.32, abs=0.01)}


def test_predict_needs_only_features(data, trained, tmp_path):
    features = shutil.copy(data / "kaldi" / "test" / "feats.ark", tmp_path)
    printed = cli("predict", trained, features).out
    assert [line.split("\t")[:2] for line in printed.splitlines()] == [[each.name, each.speaker] for each in TEST]
    cli("predict", trained, features, "--out", tmp_path / "out")
    assert (tmp_path / "out" / "speakers.tsv").read_text() == "utterance\tspeaker\tprobability\n" + printed
    scores = read_matrices(tmp_path / "out" / "log-likelihoods.scp")
    assert [each.shape for each in scores.values()] == [(len(each.states), 4) for each in TEST]
    with kio.SequentialFloatVectorReader(f"scp:{tmp_path / 'out' / 'embeddings.scp'}") as table:
        assert [(key, np.array(vector).shape) for key, vector in table] == [(each.name, (8,)) for each in TEST]


def test_new_speakers_get_an_equal_error_rate_and_no_accuracy(data, trained, tmp_path):
    strangers = kaldi_folder(tmp_path / "strangers", speech(6, seed=2, speakers=["dan", "eve"]))
    finished = cli("eval", trained, "--json", "--data", strangers)
    metrics = json.loads(finished.out)
    assert {name for name in metrics if "equal_error_rate" not in name} == {
        "frame_loss",
        "frame_accuracy",
        "frame_accuracy_low",
        "frame_accuracy_high",
    }
    assert metrics["unseen_equal_error_rate"] == metrics["equal_error_rate"]
    assert "6 of 6 utterances are by speakers who are not in training" in finished.err
    run = train(data / "kaldi", tmp_path / "run", "--validation-features", strangers, "--until", "2 steps")
    assert json.loads(cli("eval", run, "--json").out)["frame_accuracy"] > 0


def test_the_unseen_equal_error_rate_compares_only_new_speakers(trained, tmp_path):
    def scored(name, spoken):
        return json.loads(cli("eval", trained, "--json", "--data", kaldi_folder(tmp_path / name, spoken)).out)

    new = speech(12, seed=2, speakers=["dan", "eve"])
    alone, mixed = scored("alone", new), scored("mixed", TEST + new)
    assert mixed["unseen_equal_error_rate"] == pytest.approx(alone["equal_error_rate"])
    assert mixed["equal_error_rate"] != pytest.approx(alone["equal_error_rate"])
    assert mixed["baseline_unseen_equal_error_rate"] < 0.1  # one column of the features tells the speakers apart
    assert "unseen_equal_error_rate" not in scored("one", TEST + new[::2])


@pytest.mark.parametrize(
    ("utt2spk", "message"),
    [
        (None, "has no speaker; put an utt2spk"),
        ("anna_1_0000 anna\n", "utt2spk lacks the utterance 'bob_1_0001'"),
        ("".join(f"{each.name} anna\n" for each in TEST), "only the speaker 'anna'"),
    ],
)
def test_missing_speakers_end_in_one_message(tmp_path, utt2spk, message):
    folder = kaldi_folder(tmp_path / "train", TEST)
    (folder / "utt2spk").unlink() if utt2spk is None else saved(folder / "utt2spk", utt2spk)
    finished = cli("train", "speech-speaker", "--data", folder, "--run", tmp_path / "run", status=2)
    assert message in finished.err and finished.err.count("samplewise: error") == 1


def test_names_never_become_formulas(tmp_path):
    folder = kaldi_folder(tmp_path / "train", speech(8, speakers=["=1+1", "@bob"]))
    cli("predict", train(folder, tmp_path / "run", "--until", "1 step"), "--out", tmp_path / "out")
    rows = [line.split("\t") for line in (tmp_path / "out/speakers.tsv").read_text().splitlines()[1:]]
    assert len(rows) == 8 and all(name[0] == speaker[0] == "'" for name, speaker, _ in rows)
