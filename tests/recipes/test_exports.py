"""A recipe's ONNX file, fed as its page says, gives what `samplewise predict` gives."""

import kaldi_native_io
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image

from samplewise.recipes.ppo.deployment import Policy
from samplewise.recipes.ppo.environment import Environment
from samplewise.recipes.ppo.model import Agent
from tests.recipes import tiny
from tests.support import cli


def exported(name, folder, *more):
    """Return the run, the arguments to predict with, and a function from named inputs to named outputs."""
    flags, inputs = tiny.make(name, folder / "data")
    cli("train", name, *flags, *more, "--until", "12 steps", "--run", folder / "run")
    session = onnxruntime.InferenceSession(cli("export", folder / "run").out.splitlines()[0])
    names = [output.name for output in session.get_outputs()]
    return folder / "run", inputs, lambda **feed: dict(zip(names, session.run(None, feed), strict=True))


def lines_of(run, name):
    return (run / "export" / name).read_text(encoding="utf-8").splitlines()


def matrices(archive):
    with kaldi_native_io.SequentialFloatMatrixReader(archive) as reader:
        return {name: np.array(matrix) for name, matrix in reader}


def padded(utterances):
    lengths = np.array([len(each) for each in utterances])
    features = [np.pad(each, [(0, lengths.max() - len(each)), (0, 0)], constant_values=99) for each in utterances]
    return {"features": np.stack(features), "lengths": lengths}


def test_image(tmp_path):
    run, [pictures], model = exported("image", tmp_path)
    picture = pictures / "high/0.png"
    pixels = np.array(Image.open(picture), dtype=np.float32)[None, None]
    probabilities = torch.from_numpy(model(pixels=pixels)["logits"][0]).softmax(0)
    _, label, probability = cli("predict", run, picture).out.split("\t")
    assert lines_of(run, "labels.txt")[probabilities.argmax()] == label
    assert float(probabilities.max()) == pytest.approx(float(probability), abs=1e-4)


@pytest.mark.parametrize("form", ["convolutional", "dense"])
def test_gan(tmp_path, form):
    run, _, model = exported("gan", tmp_path, "--model", form)
    cli("predict", run, "--count", 1, "--seed", 3, "--out", tmp_path / "one.png")
    noise = torch.randn(1, 4, generator=torch.Generator().manual_seed(3)).numpy()
    inside_the_frame = np.array(Image.open(tmp_path / "one.png"))[1:-1, 1:-1]
    np.testing.assert_allclose(model(noise=noise)["pixels"][0, 0], inside_the_frame, atol=0.51)


def test_flow(tmp_path):
    run, [rows], model = exported("flow", tmp_path)
    header, *lines = cli("predict", run, rows).out.splitlines()
    table = np.loadtxt(lines, delimiter=",")
    assert [*lines_of(run, "columns.txt"), "log_density"] == header.split(",")
    np.testing.assert_allclose(model(rows=table[:, :-1])["log_density"], table[:, -1], rtol=1e-6)


@pytest.mark.parametrize(("env", "size"), [("Pendulum-v1", 3), ("CartPole-v1", 4)])
def test_ppo(tmp_path, env, size):
    run, _, model = exported("ppo", tmp_path, "--env", env)
    observations = np.random.default_rng(0).normal(size=(50, size)).astype(np.float32)
    np.save(tmp_path / "seen.npy", observations)
    expected = np.loadtxt(cli("predict", run, tmp_path / "seen.npy").out.splitlines(), ndmin=2)
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(model(observations=observations)["actions"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 4]], start=[[5, -2]]),
        spaces.MultiBinary(3),
        spaces.Box(np.float32([0, -np.inf, 1]), np.float32([10, np.inf, np.inf])),
        spaces.Box(-3, 7, (2, 2), np.int32),
    ],
    ids=str,
)
def test_ppo_keeps_to_each_kind_of_action_space(space):
    environment = Environment("CartPole-v1")
    environment.inner.action_space = space
    environment.choices = environment._count_choices()
    agent, observations = Agent(4, environment.choices, [8]).requires_grad_(False), torch.randn(40, 4)
    agent.actor[-1].weight *= 300  # far beyond the bounds
    expected = [np.ravel(environment.native(action)) for action in agent(observations).numpy()]
    np.testing.assert_allclose(Policy(agent, environment)(observations), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "output"), [("blstm", "log-likelihoods"), ("dnn", "log-posteriors"), ("bottleneck", "bottleneck")]
)
def test_acoustic(tmp_path, kind, output):
    run, [test], model = exported("acoustic", tmp_path, "--model", kind)
    cli("predict", run, test, "--output", output, "--out", tmp_path / "scores.ark")
    expected = matrices(f"ark:{tmp_path}/scores.ark")
    features = matrices(f"ark:{test}/feats.ark")
    scores = model(**padded(list(features.values())))[output.replace("-", "_")]
    for rows, name in zip(scores, features, strict=True):
        np.testing.assert_allclose(rows[: len(expected[name])], expected[name], atol=1e-4)


def test_speech_speaker(tmp_path):
    corpus = tmp_path / "data/kaldi"
    run, _, model = exported("speech-speaker", tmp_path, "--data", corpus)
    expected = {name: rest for name, *rest in map(str.split, cli("predict", run, corpus / "test").out.splitlines())}
    features = matrices(f"ark:{corpus}/test/feats.ark")
    logits = model(**padded(list(features.values())))["speaker_logits"]
    for name, probabilities in zip(features, torch.from_numpy(logits).softmax(1), strict=True):
        assert lines_of(run, "speakers.txt")[probabilities.argmax()] == expected[name][0]
        assert float(probabilities.max()) == pytest.approx(float(expected[name][1]), abs=2e-4)
