"""Fine-tuning a tiny random Whisper, on a language whose letters are tones."""

import json
import re
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from samplewise.formats.speech.audio import open_audio
from samplewise.recipes.transcribe import Settings, whisper
from samplewise.recipes.transcribe.text import normalised
from samplewise.recipes.transcribe.whisper.features import LogMel
from samplewise.recipes.transcribe.whisper.model import Banned, Whisper
from samplewise.recipes.transcribe.whisper.pretrained import NO_TIMES, START, TRANSCRIBE
from tests.formats.audio_files import audio_table, sayings
from tests.support import assert_same_bits, cli, logged, weights_of

END, SECONDS = 256, 2
TEST = sayings(6, seed=1)


def pretrained(folder, *, is_multilingual=True):
    vocabulary = {token: number for number, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    special = [START, "<|en|>", "<|fr|>", TRANSCRIBE, NO_TIMES]
    tokenizer = transformers.WhisperTokenizer(vocabulary | {"<|endoftext|>": END}, [], extra_special_tokens=special)
    sizes = {"d_model": 32, "max_source_positions": 50 * SECONDS, "max_target_positions": 24, "init_std": 0.2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END) | {"decoder_start_token_id": END + 1}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, **sizes, **tokens)
    network = transformers.WhisperForConditionalGeneration(config).eval()
    network.generation_config = transformers.GenerationConfig(is_multilingual=is_multilingual)
    for each in (network, tokenizer):
        each.save_pretrained(folder)
    return network


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    pretrained(folder / "base")
    audio_table(folder / "data/train.csv", sayings(42))
    audio_table(folder / "data/test.csv", TEST)
    return folder


def train(folder, run, *flags, base=None, status=0):
    data = ["--data", folder / "data", "--backbone", base or folder / "base", "--max-length", SECONDS]
    learning = ["--batch", 8, "--lr", 0.01, "--precision", "fp32"]
    return cli("train", "transcribe", *data, *learning, *flags, "--run", run, status=status)


def clips():
    random = np.random.default_rng(0)
    lengths = [1, 319, 320, 4000, 31_000, 16_000 * SECONDS]
    return [random.normal(0, level, size).astype(np.float32) for size in lengths for level in (1e-4, 0.1)]


def batch_of(samples, front_end):
    features = [torch.from_numpy(front_end.of_samples(each)) for each in samples]
    return pad_sequence(features, batch_first=True, padding_value=9), torch.tensor([*map(len, features)])


@torch.no_grad()
def test_on_whole_windows_the_loss_is_that_of_transformers(tmp_path):
    network, front_end, prompt = pretrained(tmp_path), LogMel(80, SECONDS, pads=True), [END + 1, END + 5]
    tokens = torch.randint(END, (len(clips()), 3))
    nats, _ = Whisper(deepcopy(network), prompt, END, pads=True)(
        *batch_of(clips(), front_end), tokens, torch.full((12,), 3)
    )

    features = front_end.extractor(clips(), sampling_rate=16000, return_tensors="pt").input_features
    logits = network(features, decoder_input_ids=torch.cat([torch.tensor([prompt] * 12), tokens], 1)).logits
    targets = torch.cat([tokens, torch.full((12, 1), END)], 1)
    torch.testing.assert_close(nats, -logits[:, 1:, : END + 1].log_softmax(-1).gather(2, targets[..., None]).sum())


@pytest.mark.parametrize("pads", [False, True])
def test_a_clips_loss_gradient_and_tokens_do_not_depend_on_its_batch(tmp_path, pads):
    model, front_end = Whisper(pretrained(tmp_path), [END + 1], END, pads=pads).eval(), LogMel(80, SECONDS, pads=pads)
    model.double()
    tokens, counts = torch.randint(END, (12, 5)), torch.arange(12) % 6
    trained = [each for each in model.parameters() if each.requires_grad]

    def results(rows):
        features, lengths = batch_of(clips()[rows], front_end)
        nats, said = model(features.double(), lengths, tokens[rows, : counts[rows].max()], counts[rows])
        return [nats, *torch.autograd.grad(nats, trained)], [row[row != END].tolist() for row in said]

    sums, said = results(slice(None))
    parts, said_alone = zip(*(results(slice(row, row + 1)) for row in range(12)), strict=True)
    torch.testing.assert_close(sums, [sum(each) for each in zip(*parts, strict=True)])
    assert [[each] for each in said] == list(said_alone) and len({*map(tuple, said)}) > 3


@torch.no_grad()
def test_banned_tokens_are_never_chosen(tmp_path):
    model, batch = (
        Whisper(pretrained(tmp_path), [END + 1], END, pads=False),
        batch_of(clips(), LogMel(80, 2, pads=False)),
    )
    said = model.transcribe(*batch, Banned(anywhere=range(100), at_first=[*range(200), END]))
    assert 200 <= said[:, 0].min() <= said[:, 0].max() < END and 100 <= said.min() < 200


def test_it_learns_and_resumes_to_the_same_bits_and_sharded_workers_change_nothing(folder, tmp_path):
    def weights(name, *flags):
        train(folder, tmp_path / name, "--window", "clip", "--validate-every", "2 steps", *flags)
        return weights_of(tmp_path / name)

    whole = weights("whole", "--until", "4 steps")
    first, second = (line["metrics"]["loss"] for line in logged(tmp_path / "whole") if line["split"] == "validation")
    assert second < first
    weights("parts", "--until", "2 steps")
    assert_same_bits(weights("parts", "--until", "4 steps"), whole)
    sharded = weights("sharded", "--until", "4 steps", "--workers", 2, "--shard")
    torch.testing.assert_close(sharded, whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("window", "is_multilingual"), [("clip", True), ("whole", False)])
def test_the_export_used_as_it_says_gives_the_words_of_predict(folder, tmp_path, monkeypatch, window, is_multilingual):
    """A model that has learned next to nothing writes other tokens at the least change of its input."""
    pretrained(tmp_path / "base", is_multilingual=is_multilingual)
    run, flags = tmp_path / "run", ["--window", window, "--verbatim", "--until", "1 step", "--precision", "bf16"]
    train(folder, run, *flags, base=tmp_path / "base")
    monkeypatch.setattr(whisper, "FEWEST_UNTUNED", 2)
    sample = ", on 2 of the 6 utterances" * (window == "clip")
    assert f"before fine-tuning{sample}: word_error" in cli("eval", run).err

    shutil.rmtree(tmp_path / "base")
    cli("predict", run, folder / "data/test.csv", "--out", tmp_path / "words.jsonl")
    words = [[*json.loads(line).values()][-1] for line in (tmp_path / "words.jsonl").read_bytes().splitlines()]
    cli("export", run)
    usage = {"folder": run / "export"}
    exec(re.search(r"```python(.*)```", (run / "export/README.md").read_text(), re.S)[1], usage)
    samples = [open_audio(folder / f"data/audio/{each.name}.wav").read(16000) for each in TEST]
    assert [normalised(usage["transcribe"](each), verbatim=True) for each in samples] == words and len({*words}) > 3
    if window == "whole":
        pipeline = transformers.pipeline("automatic-speech-recognition", str(run / "export"))
        heard = pipeline(samples[0], generate_kwargs={"max_new_tokens": 5, "num_beams": 1})["text"]
        assert heard.strip() and words[0].startswith(normalised(heard, verbatim=True)[:2])
    assert "decoded greedily" in cli("predict", run, folder / "data/test.csv", "--beam", 4, status=2).err


def test_only_a_backbone_trains_in_mixed_precision_by_default():
    chosen = [Settings(), Settings(backbone="one"), Settings(backbone="one", precision="fp32")]
    assert [each.precision for each in chosen] == ["fp32", "auto", "fp32"]


def test_only_many_short_clips_are_cropped_and_mistakes_are_named(folder, tmp_path, monkeypatch):
    def said(*flags, status=0):
        return train(folder, tmp_path / "run", "--dry-run", *flags, status=status).err

    assert "in the language 'fr', on whole windows" in said("--language", "fr")
    monkeypatch.setattr(whisper, "FEWEST_TO_CROP", 30)
    assert "on each clip's own frames" in said()
    assert "has no language 'fra'" in said("--language", "fra", status=2)
    assert "hears at most 2 s" in said("--max-length", 3, status=2)
    refused = cli("train", "transcribe", "--data", folder / "data", "--language", "fr", "--dry-run", status=2)
    assert "only Whisper has it" in refused.err
