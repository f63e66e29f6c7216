"""Speech to text, on a language whose letters are tones."""

import itertools
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers

import samplewise as sw
from samplewise.formats.speech.audio import open_audio
from samplewise.recipes.transcribe import Settings, decoding
from samplewise.recipes.transcribe.backbone import load_pretrained
from samplewise.recipes.transcribe.baseline import warped_distances
from samplewise.recipes.transcribe.decoding import Decoder, LanguageModel, best_path, count_ngrams
from samplewise.recipes.transcribe.model import MEL_BINS, Network
from samplewise.recipes.transcribe.parts import Parts
from samplewise.recipes.transcribe.text import character_errors, normalised, word_errors
from samplewise.recipes.transcribe.transcriber import cut_at_pauses
from tests.formats.audio_files import RATE, audio_folder, audio_table, sayings, sound, wav_bytes
from tests.formats.speech_files import saved
from tests.recipes import tiny
from tests.recipes.tiny.transcribe import SMALL
from tests.support import assert_same_bits, cli, weights_of

TEST = sayings(9, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    flags, _ = tiny.make("transcribe", folder / "data")
    cli("train", "transcribe", *flags, "--no-augment", "--validate-every", "10 epochs", "--run", folder / "run")
    return folder / "run"


def scores_of(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


def texts_of(run, *arguments):
    return [line.split("\t")[1] for line in cli("predict", run, *arguments).out.splitlines()]


def test_it_learns_to_spell_what_copying_a_neighbour_cannot(run):
    scores = scores_of(run)
    assert scores["word_error"] == scores["character_error"] == 0 < scores["baseline_word_error"] < 0.6
    assert texts_of(run, run.parent / "data/test.csv") == [each.text for each in TEST]


def test_errors_are_counted_over_all_words_and_new_letters_are_errors(run, tmp_path):
    saved(tmp_path / "one.wav", wav_bytes(sound("ab bé")))
    table = saved(tmp_path / "other.csv", 'audio,text\none.wav,"Ab, BÉ!"\none.wav,ab z bé [cough] ab\n')
    scores = scores_of(run, "--test-data", table)
    assert (scores["word_error"], scores["character_error"]) == (2 / 6, 5 / 15)
    assert scores_of(run, "--data", table) == scores and "baseline_word_error" in scores


def test_a_run_outlives_its_training_data(tmp_path):
    flags, [test] = tiny.make("transcribe", tmp_path / "data")
    cli("train", "transcribe", *flags, "--test-speakers", "bob", "--until", "1 step", "--run", tmp_path / "run")
    before = scores_of(tmp_path / "run", "--test-data", test)
    assert before.pop("baseline_word_error") > 0
    moved = (tmp_path / "data").rename(tmp_path / "moved") / test.name
    for flag in ("--data", "--test-data"):
        done = cli("eval", tmp_path / "run", "--json", flag, moved)
        assert json.loads(done.out) == before and "no trained baseline" in done.err


def test_any_rate_level_and_channels_give_the_same_words(run, tmp_path):
    loud = sound("éa ab", 44100)
    saved(tmp_path / "in/a.WAV", wav_bytes(np.stack([loud, loud], axis=1), 44100))
    saved(tmp_path / "in/deeper/b.wav", wav_bytes(sound("éa ab") / 10))
    said = cli("predict", run, tmp_path / "in")
    assert said.out == f"{tmp_path}/in/a.WAV\téa ab\n{tmp_path}/in/deeper/b.wav\téa ab\n"
    assert "resampled: 1 from 44,100 Hz; 1 mixed" in said.err


def test_predict_writes_tables_and_kaldis_text_but_never_over_transcripts(run, tmp_path):
    folder = audio_folder(tmp_path / "test", TEST)
    cli("predict", run, folder, "--out", tmp_path / "decode/text")
    assert (tmp_path / "decode/text").read_text() == (folder / "text").read_text()
    cli("predict", run, folder, "--out", tmp_path / "words.csv")
    assert (tmp_path / "words.csv").read_text().splitlines()[:2] == ["audio,text", f"{TEST[0].name},{TEST[0].text}"]
    assert "would be replaced" in cli("predict", run, folder, "--out", folder / "text", status=2).err
    table = audio_table(tmp_path / "test.csv", TEST)
    assert "is an input" in cli("predict", run, table, "--out", table, status=2).err
    assert "is not a file name for a table" in cli("predict", run, table, "--out", tmp_path / "words.srt", status=2).err


def test_predict_lists_bad_files_or_leaves_them_out(run, tmp_path):
    saved(tmp_path / "click.wav", wav_bytes(sound("a")[:3]))
    saved(tmp_path / "cut.wav", wav_bytes(sound("ab"))[:-100])
    assert "cut.wav ends before" in cli("predict", run, tmp_path, status=2).err
    assert len(texts_of(run, tmp_path, "--skip-bad")) == 1


def test_a_long_recording_is_cut_at_its_pauses(run, tmp_path):
    audio = open_audio(saved(tmp_path / "long.wav", wav_bytes(sound("abéabéabéab   " * 6))))
    pieces = list(cut_at_pauses(audio, 1))
    assert [0, *(each.stop for each in pieces)] == [*(each.start for each in pieces), audio.stop]
    assert len(pieces) > 5 and max(each.seconds for each in pieces) <= 1
    assert all(np.abs(each.read(RATE)[-200:]).max() < 0.02 for each in pieces)


def test_a_kaldi_folder_trains_as_its_table_does_and_micro_batches_change_nothing(tmp_path):
    def weights(name, data, *flags):
        validation = ["--validation-speakers", "bob", "--until", "2 steps", "--dropout", 0]
        cli("train", "transcribe", "--data", data, *SMALL, *validation, *flags, "--run", tmp_path / name)
        return weights_of(tmp_path / name)

    table, folder = audio_table(tmp_path / "all.csv", sayings(24)), audio_folder(tmp_path / "all", sayings(24))
    expected = weights("table", table)
    assert_same_bits(weights("kaldi", folder), expected)
    torch.testing.assert_close(weights("split", table, "--micro-batch", 3), expected, rtol=0, atol=1e-5)


def test_it_trains_in_16_bits_on_audio_that_a_loader_prepares(tmp_path):
    flags, _ = tiny.make("transcribe", tmp_path / "data")
    for name, more in {"alone": [], "loader": ["--loaders", 1]}.items():
        cli("train", "transcribe", *flags, "--precision", "bf16", "--until", "2 steps", *more, "--run", tmp_path / name)
    assert_same_bits(weights_of(tmp_path / "loader"), weights_of(tmp_path / "alone"))


def test_what_cannot_be_learned_is_listed_or_left_out(tmp_path):
    table = audio_table(tmp_path / "all.csv", sayings(6))
    saved(tmp_path / "short.wav", wav_bytes(sound("a")))
    saved(tmp_path / "long.wav", wav_bytes(sound("ab" * 10)))
    saved(table, table.read_text() + "short.wav,ab ab ab ab,anna\nlong.wav,ab,anna\nshort.wav,,anna\n")
    train = ["train", "transcribe", "--data", table, *SMALL, "--max-length", 1, "--validation-speakers", "bob"]
    train += ["--until", "1 step", "--run", tmp_path / "run"]
    refused = cli(*train, status=2).err
    assert all(each in refused for each in ("3 of 9", "line 8", "too short", "--max-length", "there is no text"))
    said = cli(*train, "--skip-bad").err
    assert "left out 3 of 9" in said and "4 utterances (0.0 min, 2 speakers)" in said
    assert "no test split" in cli("eval", tmp_path / "run", status=2).err


def test_parts_share_no_utterance_and_held_out_speakers_are_in_no_other(tmp_path):
    def split(**settings):
        parts = Parts(sw.Run(Settings(data=tmp_path, **settings), tmp_path / "run", resumes=False))
        parts.cut()
        return [parts[part] for part in ("train", "validation", "test")]

    audio_folder(tmp_path / "train", sayings(42))
    audio_folder(tmp_path / "test", TEST)
    assert list(map(len, split())) == [40, 2, 9] and len({*itertools.chain(*split())}) == 51
    held_out = split(validation_speakers=("bob",), test_speakers=("cleo",))
    assert [({each.speaker for each in part}, len(part)) for part in held_out] == [
        ({"anna"}, 14),
        ({"bob"}, 17),
        ({"cleo"}, 17),
    ]
    refused = cli(
        "train", "transcribe", "--data", tmp_path, "--test-speakers", "clio", "--run", tmp_path / "r", status=2
    )
    assert "did you mean 'cleo'" in refused.err


def test_a_split_column_makes_the_parts(tmp_path):
    header, *lines = audio_table(tmp_path / "all.csv", sayings(6)).read_text().splitlines()
    splits = ["train", "Test", "train", "dev", "train", "test"]
    table = saved(
        tmp_path / "all.csv", "\n".join(map(",".join, zip([header, *lines], ["split", *splits], strict=True)))
    )
    parts = Parts(sw.Run(Settings(data=table), tmp_path / "run", resumes=False))
    parts.cut()
    assert [len(parts[part]) for part in ("train", "validation", "test")] == [3, 1, 2]


def assert_ignores_padding(model, inputs, lengths):
    together, frames = model(inputs, torch.tensor(lengths))
    for row, length, scores, count in zip(inputs, lengths, together, frames, strict=True):
        torch.testing.assert_close(scores[:count], model(row[None, :length], torch.tensor([length]))[0][0])


def test_the_network_ignores_padding():
    assert_ignores_padding(Network(Settings(width=8), 5).eval(), 10 + 3 * torch.randn(4, 20, MEL_BINS), [20, 1, 9, 10])


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_beam_finds_the_text_whose_paths_sum_to_most(seed):
    probabilities, sums = np.random.default_rng(seed).dirichlet(np.ones(3), 6), defaultdict(float)
    for path in itertools.product(range(3), repeat=6):
        sums[best_path(np.eye(3)[list(path)], "ab")] += probabilities[range(6), path].prod()
    assert Decoder("ab", count_ngrams(["ab"]), 200, 0)(np.log(probabilities)) == max(sums, key=sums.get)


def test_the_language_model_mends_a_doubtful_letter_and_leaves_a_sure_one():
    def heard(doubt):
        return np.log(np.array([[0, 1, 0, 0], [0, 0, doubt, 1 - doubt]]) + 1e-12)

    decoder = Decoder("abc", count_ngrams(["ab"] * 3), 4, 0.5)
    assert [best_path(heard(0.3), "abc"), decoder(heard(0.3)), decoder(heard(1e-9))] == ["ac", "ab", "ac"]


def test_the_language_model_is_a_distribution_and_its_order_falls_with_many_ngrams(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_NGRAMS", 6)
    model = LanguageModel(count_ngrams(["abab", "ba"]), "abc")
    assert model.context == 1
    # After "a" came "b" twice and the end once. Of all 8 symbols, 3 were "b", and there were 3 kinds.
    assert model.probabilities("ba")[2] == pytest.approx((2 + 2 * (3 + 3 / 4) / (8 + 3)) / (3 + 2))
    assert [model.probabilities(text).sum() for text in ("", "a", "cc")] == pytest.approx([1, 1, 1])


def test_edits_and_normal_forms():
    assert word_errors(["a x c d", ""], ["a b c", "e f"]) == (4, 5)
    assert character_errors(["kitten"], ["sitting"]) == (3, 7)
    assert normalised("L\u2019E\u0301te\u0301, «नमस्ते»") == "l'été नमस्ते"
    assert normalised(" Yes,  [sic] ", verbatim=True) == "Yes, [sic]"


def test_time_warping_forgives_tempo_but_not_order():
    heard, *templates = torch.tensor([[0.0, 0, 0, 1, 2], [0, 1, 1, 2, 2], [2, 1, 0, 0, 0]])[..., None]
    assert warped_distances(heard, torch.stack(templates)).tolist() == [0, 5]


def pretrained(folder, kind=transformers.Wav2Vec2ForCTC, **config):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"conv_dim": (8, 8, 8), "conv_stride": (5, 8, 8), "conv_kernel": (10, 8, 8), "vocab_size": 6}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = kind(transformers.Wav2Vec2Config(**sizes, **config)).eval()
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    if kind is transformers.Wav2Vec2ForCTC:
        vocabulary = saved(folder / "vocab.json", json.dumps({"<pad>": 0, "<unk>": 1, "B": 2, "|": 3, "Z": 4, "A": 5}))
        transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "config", [{}, {"feat_extract_norm": "layer", "do_stable_layer_norm": True}], ids=["base", "large"]
)
@torch.no_grad()
def test_a_backbone_starts_as_transformers_runs_it_and_ignores_padding(tmp_path, config):
    original, samples = pretrained(tmp_path, **config), 0.1 + 0.2 * torch.randn(3, 3000)
    model = load_pretrained(str(tmp_path)).start(" abzé").eval()
    inputs = transformers.Wav2Vec2FeatureExtractor()(samples[0].numpy(), sampling_rate=16000, return_tensors="pt")
    expected = original(**inputs).logits[..., [0, 3, 5, 2, 4]].log_softmax(-1)
    torch.testing.assert_close(model(samples[:1], torch.tensor([3000]))[0][..., :5].log_softmax(-1), expected)
    assert_ignores_padding(model, samples, [3000, 640, 1501])


@pytest.mark.parametrize("kind", [transformers.Wav2Vec2ForCTC, transformers.Wav2Vec2Model], ids=["letters", "none"])
def test_a_fine_tuned_backbone_goes_back_to_transformers(tmp_path, kind):
    original, run = pretrained(tmp_path / "base", kind), tmp_path / "run"
    flags, _ = tiny.make("transcribe", tmp_path / "data")
    cli("train", "transcribe", *flags, "--backbone", tmp_path / "base", "--until", "4 steps", "--run", run)
    assert ("before fine-tuning" in cli("eval", run).err) == (kind is transformers.Wav2Vec2ForCTC)
    shutil.rmtree(tmp_path / "base")
    path = saved(tmp_path / "one.wav", wav_bytes(sound("ab éa bé", 16000), 16000))
    assert len(texts_of(run, path)) == 1

    cli("export", run)
    pipeline = transformers.pipeline("automatic-speech-recognition", str(run / "export"))
    base, alphabet = pipeline.model.wav2vec2, json.loads((run / "facts.json").read_text())["alphabet"]
    assert_same_bits(base.feature_extractor.state_dict(), original.base_model.feature_extractor.state_dict())
    assert not torch.equal(base.encoder.layer_norm.weight, original.base_model.encoder.layer_norm.weight)
    samples = open_audio(path).read(16000)
    with torch.no_grad():
        again = load_pretrained(str(run / "export")).start(alphabet).eval()
        assert_same_bits(again.state_dict(), weights_of(run))
        scores = again(torch.from_numpy(samples)[None], torch.tensor([len(samples)]))[0]
    assert " ".join(pipeline(samples)["text"].split()) == best_path(scores[0].numpy(), alphabet)


def test_a_backbones_own_code_is_never_run(tmp_path):
    pretrained(tmp_path / "base")
    saved(tmp_path / "base/own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCTC": "own.Model"}
    saved(tmp_path / "base/config.json", json.dumps(config))
    assert "auto_map" not in load_pretrained(str(tmp_path / "base")).description["config"]
    saved(tmp_path / "base/config.json", json.dumps(config | {"model_type": "own"}))
    flags, _ = tiny.make("transcribe", tmp_path / "data")
    refused = cli("train", "transcribe", *flags, "--backbone", tmp_path / "base", "--run", tmp_path / "run", status=2)
    assert "not a plain wav2vec2 or Whisper" in refused.err and not (tmp_path / "ran").exists()
