import json
import shutil
import tomllib

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn

from samplewise.formats.speech import htk, kaldi
from samplewise.recipes._shared.speech.layers import Recurrent
from tests.formats.speech_files import both_forms, htk_bytes, kaldi_folder, read_matrices, saved, speech, write_targets
from tests.recipes.tiny.acoustic import SMALL
from tests.support import assert_same, assert_same_bits, cli, logged, weights_of

TEST = speech(9, seed=1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return both_forms(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def trained(data):
    return train(data / "kaldi", data / "run", "--model", "bottleneck", "--bottleneck", 3, "--batch", 32)


def train(corpus, run, *flags):
    cli("train", "acoustic", "--data", corpus, "--run", run, *SMALL, *flags)
    return run


def scored(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


@pytest.mark.parametrize(("model", "batch"), [("dnn", 32), ("lstm", 4), ("blstm", 4)])
def test_it_learns_and_resumes_to_the_same_bits(data, tmp_path, model, batch):
    flags = ("--model", model, "--batch", batch, "--normalize", "speaker" if model == "lstm" else "global")
    whole = train(data / "kaldi", tmp_path / "whole", *flags)
    metrics = scored(whole)
    assert set(metrics) == {
        "loss",
        *(f"frame_accuracy{end}" for end in ("", "_low", "_high")),
        "baseline_frame_accuracy",
    }
    assert metrics["frame_accuracy"] > 0.9
    train(data / "kaldi", tmp_path / "parts", *flags, "--until", "13 steps")
    cli("train", "acoustic", "--run", tmp_path / "parts", "--until", "6 epochs")
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(whole))


def test_the_baseline_is_scikit_learns_discriminant_on_the_training_part(tmp_path):
    noise = np.random.default_rng(0)
    parts = {
        name: [
            each._replace(features=each.features + noise.normal(0, 2, each.features.shape).astype("f4"))
            for each in speech(40, seed)
        ]
        for seed, name in enumerate(["train", "dev", "test"])
    }
    tables = {}
    for name, spoken in parts.items():
        kaldi_folder(tmp_path / "data" / name, spoken)
        padded = [np.pad(each.features, ((5, 5), (0, 0)), "edge") for each in spoken]
        rows = [features[time : time + 11].ravel() for features in padded for time in range(len(features) - 10)]
        tables[name] = rows, np.concatenate([each.states for each in spoken])
    expected = LinearDiscriminantAnalysis().fit(*tables["train"]).score(*tables["test"])
    run = train(tmp_path / "data", tmp_path / "run", "--until", "1 step")
    assert 0.3 < expected < 0.9 and scored(run)["baseline_frame_accuracy"] == pytest.approx(expected, abs=0.005)
    assert "baseline_frame_accuracy" not in scored(run, "--data", tmp_path / "data/test")


def test_it_says_what_it_read_and_scores_any_part(data, tmp_path):
    run = tmp_path / "run"
    said = " ".join(
        cli("train", "acoustic", "--data", data / "htk", "--run", run, *SMALL, "--until", "2 steps").err.split()
    )
    assert "train 38 utterances" in said and "validation 4 utterances" in said and "states 4: sil, a, b, c" in said
    assert scored(run, "--split", "validation")["loss"] == pytest.approx(logged(run)[-1]["metrics"]["loss"])
    assert "scoring 38 utterances" in cli("eval", run, "--split", "train").err


@pytest.mark.parametrize("form", ["kaldi", "htk"])
def test_speakers_who_are_held_out_are_gathered_from_every_part(data, tmp_path, form):
    held_out = [
        "--validation-speakers",
        "bob",
        "--test-speakers",
        "cleo",
        "--normalize",
        "global",
        "--until",
        "2 steps",
    ]
    run = train(data / form, tmp_path / "run", *held_out)
    for split, count in {"train": 14, "validation": 17, "test": 17}.items():
        assert f"scoring {count} utterances" in cli("eval", run, "--split", split).err
    cleo = kaldi_folder(tmp_path / "cleo", [each for each in speech(42) + TEST if each.speaker == "cleo"])
    assert scored(run) == scored(run, "--test-features", cleo)
    assert cli("predict", run).out.count("cleo_") == cli("predict", run).out.count("[") == 17
    refused = cli("train", "acoustic", "--data", data / form, "--test-speakers", "clio", "--run", tmp_path, status=2)
    assert "did you mean 'cleo'" in refused.err


@pytest.mark.parametrize("name", ["scores.npy", "scores.ark.gz", "scores.csv"])
def test_a_suffix_that_cannot_be_honoured_is_refused(trained, tmp_path, name):
    assert "ends in .ark" in cli("predict", trained, "--out", tmp_path / name, status=2).err


def test_htk_kaldi_and_separate_files_give_the_same_model(data, tmp_path):
    flags = ("--until", "4 steps")
    expected = train(data / "kaldi", tmp_path / "kaldi", *flags)
    assert_same_bits(weights_of(train(data / "htk", tmp_path / "htk", *flags)), weights_of(expected))
    files = {"--features": "htk/train.scp", "--targets": "htk/train.mlf", "--states": "htk/state.list"}
    files |= {"--test-features": "kaldi/test/feats.ark", "--test-targets": "kaldi/test/pdf.ark"}
    named = [word for flag, path in files.items() for word in (flag, data / path)]
    cli("train", "acoustic", "--run", tmp_path / "files", *SMALL, *flags, *named)
    assert scored(tmp_path / "files") == scored(tmp_path / "htk") == scored(expected)
    assert (
        f"from {data / 'htk/test.scp'}, {data / 'htk/test.mlf'}"
        in cli("eval", tmp_path / "files", "--data", data / "htk").err
    )


def test_two_workers_give_the_weights_of_one(data, tmp_path):
    flags = ("--batch", 8, "--micro-batch", 3, "--until", "7 steps")
    one = train(data / "htk", tmp_path / "one", *flags)
    two = train(data / "htk", tmp_path / "two", *flags, "--workers", 2)
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "fsadagrad"])
def test_block_momentum_carries_each_block_further(data, tmp_path, optimizer):
    def weights(name, *flags):
        common = ("--model", "dnn", "--optimizer", optimizer, "--batch", 32, "--until", "4 steps")
        return weights_of(train(data / "kaldi", tmp_path / name, *common, *flags))["head.0.weight"]

    first, plain = weights("first", "--lr", 0), weights("plain")
    blocks = weights("blocks", "--block-size", "128 samples", "--block-momentum", 0.5)
    assert not torch.equal(plain, first)
    torch.testing.assert_close(blocks - first, 1.5 * (plain - first))


def test_other_targets_are_looked_for_in_every_part(data, tmp_path):
    corpus = shutil.copytree(data / "kaldi", tmp_path / "kaldi")
    for part, spoken in {"train": speech(42), "test": TEST}.items():
        write_targets(corpus / part / "phones.ark", {each.name: 3 - each.states for each in spoken})
    run = train(corpus, tmp_path / "run", "--model", "dnn", "--batch", 32, "--targets", corpus / "train" / "phones.ark")
    assert scored(run)["frame_accuracy"] > 0.9


def test_newbob_halves_the_rate_and_then_stops(data, tmp_path):
    flags = ("--model", "dnn", "--optimizer", "sgd", "--decay", "newbob", "--newbob-gain", 100, "--batch", 4)
    run = train(data / "kaldi", tmp_path / "run", *flags, "--validate-every", "100 steps")
    rates = [line["metrics"]["lr"] for line in logged(run) if line["split"] == "train"]
    assert rates == pytest.approx([0.03, 0.03, 0.015, 0.0075])
    assert json.loads((run / "summary.json").read_text())["status"] == "stopped early"


def test_the_cntk_preset_has_the_originals_settings_and_resumes(data, tmp_path):
    command = ("train", "acoustic", "--preset", "cntk", "--data", data / "htk", "--run")
    cli(*command, tmp_path / "whole", "--until", "3 steps")
    for until in ("2 steps", "3 steps"):
        cli(*command, tmp_path / "parts", "--until", until)
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))
    config = tomllib.loads((tmp_path / "whole" / "config.toml").read_text())
    original = {"model": "lstm", "layers": 3, "width": 256, "context": 2, "batch_frames": 640}
    assert config.items() >= (original | {"optimizer": "fsadagrad", "lr": 0.001, "max_grad_norm": 15}).items()
    losses = [line["metrics"]["loss"] for line in logged(tmp_path / "whole") if line["split"] == "validation"]
    assert losses[-1] < losses[0]


def test_the_bidirectional_lstm_equals_pytorchs_on_each_utterance_alone():
    torch.manual_seed(0)
    ours, theirs = Recurrent(3, 4, 2, 0, bidirectional=True).double(), nn.LSTM(3, 4, 2, bidirectional=True).double()
    for stack, suffix in ((ours.forwards, ""), (ours.backwards, "_reverse")):
        for number, layer in enumerate(stack):
            layer.load_state_dict({key: getattr(theirs, f"{key[:-1]}{number}{suffix}") for key in layer.state_dict()})
    values, lengths = torch.randn(3, 6, 3, dtype=torch.float64), torch.tensor([4, 6, 1])
    for output, utterance, length in zip(ours(values, lengths), values, lengths, strict=True):
        assert_same(output[:length], theirs(utterance[:length])[0])


def test_predict_writes_posteriors_likelihoods_and_bottleneck_features(data, trained, tmp_path):
    found = {}
    for output in ("log-posteriors", "log-likelihoods", "bottleneck"):
        cli("predict", trained, data / "kaldi" / "test", "--output", output, "--out", tmp_path / f"{output}.ark")
        matrices = read_matrices(tmp_path / f"{output}.scp")
        assert [(key, len(rows)) for key, rows in matrices.items()] == [(each.name, len(each.states)) for each in TEST]
        found[output] = np.concatenate(list(matrices.values()))
    posteriors, states = found["log-posteriors"], np.concatenate([each.states for each in TEST])
    np.testing.assert_allclose(np.exp(posteriors).sum(axis=1), 1, atol=1e-5)
    assert (posteriors.argmax(axis=1) == states).mean() == pytest.approx(scored(trained)["frame_accuracy"])
    counts = np.bincount(np.concatenate([each.states for each in speech(42)]))
    priors = np.exp(posteriors - found["log-likelihoods"])
    np.testing.assert_allclose(priors, np.tile(counts / counts.sum(), (len(states), 1)), atol=0.01)
    assert found["bottleneck"].shape == (len(states), 3)


def test_predict_gives_the_same_scores_in_every_form(data, trained, tmp_path):
    printed = dict(kaldi.read_table(saved(tmp_path / "text.ark", cli("predict", trained).out)))
    cli("predict", trained, data / "htk" / "test.scp", "--out", tmp_path / "htk")
    written = list(htk.index_features(tmp_path / "htk" / "log-likelihoods.scp"))
    for each, utterance in zip(TEST, written, strict=True):
        assert utterance.matrix.path == tmp_path / "htk" / each.speaker / f"{each.name}.htk"
        np.testing.assert_allclose(utterance.read(), printed[each.name], atol=1e-4)
    alone = saved(tmp_path / "loose" / "anna" / "one.mfc", htk_bytes(TEST[0].features))
    cli("predict", trained, alone, tmp_path / "loose", "--format", "kaldi", "--out", tmp_path)
    found = read_matrices(tmp_path / "log-likelihoods.scp")
    np.testing.assert_allclose([found["one"], found["anna/one"]], [written[0].read()] * 2, atol=1e-4)


def test_a_state_that_training_never_saw_does_not_win(data, tmp_path):
    run = train(data / "kaldi", tmp_path / "run", "--model", "dnn", "--batch", 32, "--state-count", 6)
    cli("predict", run, "--out", tmp_path / "out.ark")
    scores = np.concatenate(list(read_matrices(tmp_path / "out.scp").values()))
    assert scores.shape[1] == 6 and np.isfinite(scores).all() and scores.argmax(axis=1).max() == 3


def test_predict_never_replaces_data(data, trained):
    for out, message in {"kaldi/test/feats.ark": "would be replaced", "htk/train.ark": "would be replaced"}.items():
        assert message in cli("predict", trained, "--out", data / out, status=2).err


def test_a_folder_that_is_not_split_is_never_scored_as_its_own_test(data, tmp_path):
    run = train(data / "kaldi" / "train", tmp_path / "run", "--until", "1 step")
    assert "has no test split" in cli("eval", run, status=2).err
    whole = scored(run, "--data", data / "kaldi")
    del whole["baseline_frame_accuracy"]  # it needs the training split
    assert scored(run, "--data", data / "kaldi" / "test") == whole


def test_other_features_are_refused_by_a_trained_run(trained, tmp_path):
    folder = kaldi_folder(tmp_path / "narrow", [each._replace(features=each.features[:, :2]) for each in TEST])
    for command in (("eval", trained, "--data", folder), ("predict", trained, folder)):
        assert "'anna_1_0000': the features have 2 columns, and the model takes 5" in cli(*command, status=2).err
    assert "other data" in cli("train", "acoustic", "--run", trained, "--data", folder, status=2).err


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("train.mlf", lambda text: text.replace(b" sil\n", b" hum\n"), "anna_0_0000.lab': the state 'hum' is not"),
        ("train.chunk", lambda data: data[:-9], "train.chunk, utterance 'anna/anna_0_0000': the header claims"),
        ("train.scp", lambda text: text.replace(b"_0_", b"_9_"), "42 with no labels"),
        ("train.scp", lambda text: b"u copy-feats ark:a.ark ark:- |\n", "shell pipe"),
        ("train.scp", lambda text: b"", "holds no frames"),
        ("train.scp", lambda text: text.splitlines()[0], "too few to hold out"),
    ],
)
def test_bad_data_end_in_one_message_and_no_run(data, tmp_path, file, change, message):
    corpus = shutil.copytree(data / "htk", tmp_path / "htk")
    saved(corpus / file, change((corpus / file).read_bytes()))
    finished = cli("train", "acoustic", "--data", corpus, "--run", tmp_path / "run", status=2)
    assert message in finished.err and finished.err.count("samplewise: error") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "there are no data"),
        (("--context", -1), "--context=-1"),
        (("--batch", 4, "--batch-frames", 99), "both set the batch size"),
        (("--block-momentum", 0.5), "--block-size"),
        (("--schedule", "5 min"), "--schedule"),
        (("--preset", "cntk", "--decay", "cosine"), "no cosine schedule"),
    ],
)
def test_bad_settings_are_named(tmp_path, flags, message):
    assert message in cli("train", "acoustic", "--run", tmp_path / "run", *flags, status=2).err
