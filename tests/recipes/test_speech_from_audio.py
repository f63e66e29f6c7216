"""`acoustic` and `speech-speaker` compute Kaldi's features from audio."""

import json

import kaldi_native_io as kio
import numpy as np
import pytest

from samplewise.formats.speech.audio import open_audio
from samplewise.formats.speech.audio_features import Extractor
from tests.formats.audio_files import PITCHES, RATE, audio_folder, sayings, sound, wav_bytes
from tests.formats.speech_files import read_matrices, saved, write_table, write_targets
from tests.recipes.tiny.acoustic import SMALL
from tests.support import assert_same_bits, cli, weights_of

TEST = sayings(6, seed=1)
CONFIG = "--sample-frequency=8000\n--use-energy=false\n--num-ceps=6\n"


def aligned(folder):
    """Each letter lasts six frames, and the last two frames of an utterance do not fit in it."""
    for part, said in {"train": sayings(21), "test": TEST}.items():
        states = {each.name: np.repeat([list(PITCHES).index(letter) for letter in each.text], 6) for each in said}
        write_targets(audio_folder(folder / part, said) / "pdf.ark", {name: ids[1:-1] for name, ids in states.items()})
    return folder


def store_features(corpus, config):
    extractor = Extractor.from_config(config, "mfcc")
    for part in ("train", "test"):
        lines = map(str.split, (corpus / part / "wav.scp").read_text().splitlines())
        features = {name: extractor(open_audio(corpus / path).read(RATE)) for name, path in lines}
        write_table(kio.FloatMatrixWriter, corpus / part / "feats.ark", features)


def train(recipe, corpus, run, *flags):
    cli("train", recipe, "--data", corpus, "--run", run, *SMALL, "--batch", 4, *flags)
    return run


@pytest.mark.parametrize("recipe", ["acoustic", "speech-speaker"])
def test_audio_gives_the_run_that_its_stored_features_give(tmp_path, recipe):
    corpus, config = aligned(tmp_path / "data"), saved(tmp_path / "conf/mfcc.conf", CONFIG)
    flags = ["--until", "6 steps", "--group-by", "speaker"]  # audio and features have different hashes
    heard = train(recipe, corpus, tmp_path / "heard", *flags)
    scores = cli("eval", heard).out
    store_features(corpus, config)
    stored = train(recipe, corpus, tmp_path / "stored", *flags)
    assert_same_bits(weights_of(heard), weights_of(stored))
    assert cli("eval", stored).out == scores

    one = corpus / f"audio/{TEST[0].name}.wav"
    assert "--feature-config" in cli("predict", stored, one, status=2).err
    expected = cli("predict", stored, one, "--feature-config", config).out
    config.unlink()
    assert cli("predict", heard, one).out == expected and expected.startswith(TEST[0].name)


def test_a_run_keeps_to_its_own_features_whatever_is_stored_and_whatever_the_rate(tmp_path):
    corpus = aligned(tmp_path / "data")
    store_features(corpus, saved(tmp_path / "other.conf", CONFIG))
    run = train("acoustic", corpus, tmp_path / "run", "--compute", "fbank")
    assert json.loads((run / "facts.json").read_text())["columns"] == 23
    assert json.loads(cli("eval", run, "--json").out)["frame_accuracy"] > 0.85
    assert (
        "other options"
        in cli("predict", run, corpus / "audio", "--feature-config", saved(tmp_path / "fbank.conf", ""), status=2).err
    )

    # As in Kaldi, the first channel counts.
    saved(tmp_path / "new/call.wav", wav_bytes(np.stack([sound("abé", 16000), sound("ééa", 16000)], axis=1), 16000))
    cli("predict", run, tmp_path / "new", corpus / "test", "--out", tmp_path / "out")
    scores = read_matrices(tmp_path / "out/log-likelihoods.scp")
    assert len(scores) == 7 and scores["call"].argmax(1)[[2, 8, 14]].tolist() == [0, 1, 2]
    cli("export", run)
    assert (run / "export/fbank.conf").read_text() == "--sample-frequency=8000\n--dither=0\n"


def test_bad_audio_is_listed_and_audio_with_no_alignment_is_sent_to_transcribe(tmp_path):
    corpus = aligned(tmp_path / "data")
    command = ["train", "acoustic", "--run", tmp_path / "run", *SMALL, "--until", "1 step", "--data"]
    saved(corpus / "audio/bob_0_001.wav", "<html>")
    assert "bob_0_001.wav is a web page" in cli(*command, corpus, status=2).err
    assert "left out 1 of 21" in cli(*command, corpus, "--skip-bad").err
    (corpus / "test/pdf.scp").unlink(), (corpus / "test/pdf.ark").unlink()
    for data in (corpus / "test", corpus / "audio"):
        assert "the recipe transcribe" in cli(*command, data, status=2).err
    assert "wav.scp" in cli(*command, corpus / "audio/anna_0_000.wav", status=2).err
