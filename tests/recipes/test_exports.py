"""Each recipe's ONNX file, fed only as its `usage.md` says, gives what `samplewise predict` gives.

The inputs are prepared here with other libraries, and never with samplewise's own readers.
"""

import csv
import re
import runpy
import unicodedata
import wave
from datetime import date, timedelta
from itertools import groupby
from pathlib import Path

import av
import gymnasium
import kaldi_native_fbank
import kaldi_native_io
import netCDF4
import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from gymnasium import spaces
from PIL import Image

from samplewise.recipes.ppo.deployment import Policy
from samplewise.recipes.ppo.environment import Environment
from samplewise.recipes.ppo.model import Agent
from tests.formats.raster_files import save_netcdf
from tests.formats.test_video_files import write_video
from tests.recipes import tiny
from tests.recipes.tiny import lyrics, video
from tests.support import cli


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Exported:
    """The export of a short run, which is called with named inputs and returns named outputs."""

    def __init__(self, recipe, *more, steps=12):
        flags, self.inputs = tiny.make(recipe, Path("data").absolute())
        cli("train", recipe, *flags, *more, "--precision", "fp32", "--until", f"{steps} steps", "--run", "run")
        self._session = onnxruntime.InferenceSession(cli("export", "run", "--out", "public").out.splitlines()[0])
        self.usage = Path("public/usage.md").read_text(encoding="utf-8")
        prose = self.usage.split("```", 2)[2]
        for tensor in (*self._session.get_inputs(), *self._session.get_outputs()):
            assert f"`{tensor.name}`" in prose, f"usage.md does not explain {tensor.name}"
        for name in re.findall(r"`(\w+\.(?:txt|csv|conf|py))`", prose):
            assert Path("public", name).is_file()

    def __call__(self, **feed):
        wanted, names = self._session.get_inputs(), [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, {each.name: feed[each.name] for each in wanted}), strict=True))

    def says(self, pattern):
        """Return the numbers that stand for each # in a phrase of `usage.md`."""
        found = re.search(re.escape(pattern).replace("\\#", r"(-?\d+(?:\.\d+)?)"), self.usage)
        assert found, f"usage.md does not say {pattern!r}"
        return [float(each) if "." in each else int(each) for each in found.groups()]

    def shape(self, name):
        return re.search(rf"put +{name} +\w+\[(.*)\]", self.usage)[1].split(", ")


def lines_of(name):
    return Path("public", name).read_text(encoding="utf-8").splitlines()


def predicted(*arguments):
    return cli("predict", "run", *arguments).out


def softmax(logits):
    return torch.from_numpy(logits).softmax(-1).numpy()


def likeliest(probabilities, labels):
    return lines_of(labels)[probabilities.argmax()], pytest.approx(probabilities.max(), abs=2e-4)


def collapsed(scores, symbols):
    return "".join(lines_of(symbols)[best] for best, _ in groupby(scores.argmax(1))).replace("<blank>", "")


def token_numbers(model, text):
    text, tokens = unicodedata.normalize("NFC", text), lines_of("vocabulary.txt")
    if "cut it into characters" in model.usage:
        model.says("`<U+0020>`")
        cut = [f"<U+{ord(each):04X}>" if each.isspace() else each for each in text]
    elif "with ▁ before each word" in model.usage:
        longest_first = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        cut = [piece for word in text.split() for piece in re.findall(f"{longest_first}|.", f"▁{word}")]
    else:
        cut = text.split()
    return [tokens.index(each if each in tokens else "<unk>") for each in cut]


def matrices(archive):
    with kaldi_native_io.SequentialFloatMatrixReader(archive) as reader:
        return {name: np.array(matrix) for name, matrix in reader}


def padded(utterances):
    lengths = np.array([len(each) for each in utterances])
    features = [np.pad(each, [(0, lengths.max() - len(each)), (0, 0)]) for each in utterances]
    return {"features": np.stack(features), "lengths": lengths}


def test_image():
    model, given = Exported("image"), {}
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 23, 4), dtype=np.uint8)).save("new.png")
    exec(re.search("```python(.*?)```", model.usage, re.DOTALL)[1], given)
    [logits] = model(**given["prepare"]("new.png"))["logits"]
    _, label, probability = predicted("new.png").split("\t")
    assert (label, float(probability)) == likeliest(softmax(logits), "labels.txt")


@pytest.mark.parametrize("form", ["convolutional", "dense"])
def test_gan(form):
    model = Exported("gan", "--model", form)
    predicted("--count", 1, "--seed", 3, "--out", "one.png")
    noise = torch.randn(1, int(model.shape("noise")[1]), generator=torch.Generator().manual_seed(3)).numpy()
    inside_the_frame = np.array(Image.open("one.png"))[1:-1, 1:-1]
    np.testing.assert_allclose(model(noise=noise)["pixels"][0, 0], inside_the_frame, atol=0.51)


def test_flow():
    model = Exported("flow")
    table = [*csv.DictReader(predicted(*model.inputs).splitlines())]
    rows = np.array([[float(row[name]) for name in re.findall(r"\d\. `(.+)`", model.usage)] for row in table])
    np.testing.assert_allclose(model(rows=rows)["log_density"], [float(row["log_density"]) for row in table], rtol=1e-6)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_ppo(name):
    model, space = Exported("ppo", "--env", name), gymnasium.make(name).observation_space
    seen = np.random.default_rng(0).normal(size=(50, *space.shape))
    observations = np.stack([spaces.flatten(space, observation) for observation in seen])
    np.save("seen.npy", observations)
    expected = np.loadtxt(predicted("seen.npy").splitlines(), ndmin=2)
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
def test_acoustic(kind, output):
    model = Exported("acoustic", "--model", kind)
    predicted(*model.inputs, "--output", output, "--out", "scores.ark")
    expected, features = matrices("ark:scores.ark"), matrices("ark:data/kaldi/test/feats.ark")
    scores = model(**padded(list(features.values())))[output.replace("-", "_")]
    for rows, name in zip(scores, features, strict=True):
        np.testing.assert_allclose(rows[: len(expected[name])], expected[name], atol=1e-4)


def test_speech_speaker():
    model, features = Exported("speech-speaker", "--data", "data/kaldi"), matrices("ark:data/kaldi/test/feats.ark")
    rows = map(str.split, predicted("data/kaldi/test").splitlines())
    logits = model(**padded(list(features.values())))["speaker_logits"]
    assert {name: (speaker, float(probability)) for name, speaker, probability in rows} == {
        name: likeliest(softmax(each), "speakers.txt") for name, each in zip(features, logits, strict=True)
    }


def filterbanks(path):
    stated, options = dict(line[2:].split("=") for line in lines_of("fbank.conf")), kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq = rate = float(stated.pop("sample-frequency"))
    options.frame_opts.dither, options.mel_opts.num_bins = float(stated.pop("dither")), int(stated.pop("num-mel-bins"))
    bank = kaldi_native_fbank.OnlineFbank(options)
    with wave.open(str(path)) as audio:
        assert not stated and audio.getframerate() == rate
        bank.accept_waveform(rate, np.frombuffer(audio.readframes(-1), "<i2").tolist())
    bank.input_finished()
    return np.stack([bank.get_frame(number) for number in range(bank.num_frames_ready)])


def test_transcribe():
    model, recordings = Exported("transcribe", steps=70), sorted(Path("data/audio").glob("*_1_*.wav"))
    scores, frames = model(**padded([*map(filterbanks, recordings)])).values()
    texts = [collapsed(each[:count], "symbols.txt") for each, count in zip(scores, frames, strict=True)]
    expected = [line.split("\t")[1] for line in predicted(*recordings, "--beam", 1, "--lm-weight", 0).splitlines()]
    assert [text.replace("<space>", " ").split() for text in texts] == [*map(str.split, expected)]
    assert len({*expected}) > 1


def crf_call(scores, kmers):
    """Follow the path with the highest product of posteriors. A stay is a move that scores 0, and calls no base."""
    states = sorted({kmer[1:] for kmer in kmers})
    steps = [(kmer[:-1], kmer[1:], kmer[-1]) for kmer in kmers] + [(state, state, "") for state in states]
    leaves, enters = (np.array([states.index(step[end]) for step in steps]) for end in (0, 1))
    weights = torch.tensor(np.pad(scores, [(0, 0), (0, len(states))]), dtype=torch.float64, requires_grad=True)
    mass = torch.ones(len(states), dtype=torch.float64)
    for row in weights.exp():
        mass = torch.zeros_like(mass).index_add(0, torch.from_numpy(enters), mass[leaves] * row)
    mass.sum().log().backward()  # the gradient of log Z is each step's posterior
    best = dict.fromkeys(states, (0.0, ""))
    for row in weights.grad.log().tolist():
        before, best = best, dict.fromkeys(states, (-np.inf, ""))
        for (left, entered, base), score in zip(steps, row, strict=True):
            best[entered] = max(best[entered], (before[left][0] + score, before[left][1] + base))
    return max(best.values())[1]


@pytest.mark.parametrize("head", ["ctc", "crf"])
def test_basecaller(head):
    model = Exported("basecaller", "--head", head, steps=20)
    current = np.loadtxt("data/chiron/valid/v.signal").ravel()[:600]
    np.savetxt("new.signal", current, "%d")
    scale, offset = model.says("# * (x - low) / (high - low) - #")
    limit, factor = model.says("1st and 99th percentiles of the samples within # * # median absolute deviations")
    distance = abs(current - np.median(current))
    low, high = np.percentile(current[distance < limit * factor * np.median(distance)], [1, 99])
    [[scores]] = model(signal=np.float32(scale * (current - low) / (high - low) - offset)[None]).values()
    bases = crf_call(scores, lines_of("labels.txt")) if head == "crf" else collapsed(scores, "labels.txt")
    assert bases == predicted("new.signal", "--beam", 1, "--window", 600).splitlines()[1] != ""


@pytest.mark.parametrize("recipe", ["word-lm", "char-lm"])
def test_language_models(recipe):
    model, line = Exported(recipe), unicodedata.normalize("NFD", "the café hums quietly")
    end = lines_of("vocabulary.txt").index("<eos>")
    tokens, state = [end, *token_numbers(model, line), end], np.zeros([1, *map(int, model.shape("state")[1:])], "f")
    first = model(tokens=np.array([tokens[:2]]), state=state)
    rest = model(tokens=np.array([tokens[2:-1]]), state=first["next_state"])
    chances = softmax(np.concatenate([first["logits"][0], rest["logits"][0]]))[range(len(tokens) - 1), tokens[1:]]
    Path("test.txt").write_text(f"{line}\n", encoding="utf-8")
    loss = re.search(r"^loss +(.+)", cli("eval", "run", "--data", "test.txt").out, re.MULTILINE)[1]
    assert -np.log(chances).mean() == pytest.approx(float(loss), abs=1e-4)


def test_autoencoder():
    model, sentences = Exported("autoencoder"), ["the nai\u0308ve owl naps again", "a zebra"]
    rows = [[*token_numbers(model, each), lines_of("vocabulary.txt").index("<eos>")] for each in sentences]
    predicted(*sentences, "--out", "embeddings.npy")
    words = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])
    np.testing.assert_allclose(model(words=words)["embeddings"], np.load("embeddings.npy"), atol=1e-5)


@pytest.mark.parametrize("unit", ["words", "subwords"])
def test_transformer(unit):
    model, line = Exported("transformer", "--tokens", unit, "--lr", 0.005, steps=50), "a e\u0301 c"
    tokens = lines_of("vocabulary.txt")
    source, prefix = [*token_numbers(model, line), tokens.index("<eos>"), 0], [tokens.index("<bos>")]
    while tokens[prefix[-1]] != "<eos>" and len(prefix) < 20:
        prefix.append(model(source=np.array([source]), prefix=np.array([prefix]))["logits"][0, -1].argmax())
    output = (" " if unit == "words" else "").join(tokens[number] for number in prefix[1:-1]).replace("▁", " ")
    assert output.split() == predicted(line, "--beam", 1).split() != []


def test_lyrics():
    model, lines = Exported("lyrics", steps=120), [*filter(None, lyrics.song(34).splitlines())]
    assert "samplewise" not in Path("public/features.py").read_text(encoding="utf-8")
    features = runpy.run_path("public/features.py")
    [logits] = model(
        similarities=features["similarity_matrices"](lines, lines_of("channels.txt"))[None],
        features=features["line_features"](lines)[None],
        counts=np.array([len(lines)]),
    )["logits"]
    song = "".join(line + "\n" * (1 + (logit > 0)) for line, logit in zip(lines, logits.tolist(), strict=True)).strip()
    Path("plain.txt").write_text("\n".join(lines), encoding="utf-8")
    assert song == predicted("plain.txt").strip() and "\n\n" in song


def test_forecast():
    stored = np.random.default_rng(0).normal(2880, 10, (64, 4, 5)).astype(np.float32)
    model = Exported("forecast", "--data", save_netcdf(Path("a.nc"), {"t": stored}), "--crop-size", 4, "--scale", 0.1)
    predicted("--start", "next", "--out", "out")
    [count], [scale] = model.says("the last # frames"), model.says("by #, and")
    with netCDF4.Dataset("a.nc") as file:
        rows = np.argsort(file["lat"][:])[:: -1 if "Row 0 is the northernmost" in model.usage else 1]
        values = scale * np.asarray(file["t"][-count:])[None, :, rows]
    seasons = {int(row["day_of_year"]): int(row["season"]) for row in csv.DictReader(lines_of("seasons.csv"))}
    days = [(date(2020, 1, 1) + timedelta(16 * frame)).timetuple().tm_yday for frame in range(64 - count, 65)]
    known = np.array([[seasons[day] for day in days]])
    outputs = model(values=values, weights=np.ones_like(values), seasons=known[:, :-1], seasons_ahead=known[:, -1:])
    np.testing.assert_allclose(outputs["forecast"][0, 0], tifffile.imread(*Path("out/step_1").iterdir()), rtol=1e-5)


def test_video():
    model = Exported("video")
    [rate], size = model.says("# frames a second"), model.says("to # wide by # high")
    (width, height, length), [count] = model.says("central # by # pixels of # frames"), model.says("softmax of # ")
    write_video(Path("new.mp4"), video.drifting("up", np.random.default_rng(1)).repeat(2, 1).repeat(3, 2))
    with av.open("new.mp4") as file:
        assert file.streams.video[0].average_rate == rate
        frames = np.stack([each.reformat(*size, "gray", interpolation="AREA").to_ndarray() for each in file.decode()])
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    starts = np.linspace(0, len(frames) - length, count).round().astype(int)
    central = frames[None, :, top : top + height, left : left + width]
    clips = np.stack([central[:, start : start + length] for start in starts])
    probabilities = dict(zip(lines_of("labels.txt"), softmax(model(clips=clips)["logits"]).mean(0), strict=True))
    fields = predicted("new.mp4", "--top", 4).split()[1:]
    # FFmpeg's usual rounding is not that of `predict`, which asks for the same bits on every processor.
    assert dict(zip(fields[::2], map(float, fields[1::2]), strict=True)) == pytest.approx(probabilities, abs=2e-3)


def test_group_activity():
    model = Exported("group-activity")
    predicted("--out", "out")
    group = next(csv.DictReader(Path("out/groups.csv").read_text().splitlines()))
    people = [*csv.DictReader(Path("out/people.csv").read_text().splitlines())][:2]
    (steps, stride), [labelled] = model.says("has # steps, # frame"), model.says("step #, from 0")
    frames = int(group["frame"]) + stride * (np.arange(steps) - labelled)
    clip, (height, width) = f"{group['video']}/{group['frame']}", map(int, model.shape("crops")[-2:])
    tracks = np.loadtxt(f"data/matches/tracks/{clip}/{group['frame']}.txt", int, usecols=range(6))
    boxes = {(person, frame): box for person, *box, frame in tracks.tolist()}

    def crop(person, frame):
        picture = Image.open(f"data/matches/videos/{clip}/{frame}.jpg").crop(boxes[person, frame])
        return np.array(picture.resize((width, height), Image.Resampling.BILINEAR)).transpose(2, 0, 1)

    outputs = model(
        boxes=np.float32([[[boxes[person, frame] for frame in frames] for person in range(2)]]),
        crops=np.array([[[crop(person, frame) for frame in frames] for person in range(2)]]),
        pictured=np.ones((1, 2, steps), bool),
    )
    assert (group["activity"], float(group["probability"])) == likeliest(outputs["activities"][0], "activities.txt")
    for person, actions in zip(people, outputs["actions"][0], strict=True):
        assert (person["action"], float(person["probability"])) == likeliest(actions, "actions.txt")
