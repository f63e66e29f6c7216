import io
import itertools
import json
import math
import random
import sys
import tracemalloc
import unicodedata

import pytest
import torch
from rapidfuzz.distance import LCSseq

import samplewise as sw
from samplewise.formats.language.lines import Line
from samplewise.recipes._shared.sentences.rows import END, PAD, START, previous_tokens
from samplewise.recipes.transformer import Settings, objective
from samplewise.recipes.transformer.memory import recalled
from samplewise.recipes.transformer.model import Transformer
from samplewise.recipes.transformer.scores import TranslationScores, error_rates
from samplewise.recipes.transformer.search import Decoder, beam_search
from samplewise.recipes.transformer.text import Tokenizer, learn_vocabulary, parts_of
from tests.recipes.tiny.transformer import SMALL, pairs, write_pairs
from tests.support import assert_same, assert_same_bits, cli, weights_of

BRIEF = ["--schedule", "6 steps", "--batch-tokens", 64, "--lr", 0.002, "--precision", "fp32"]
SOURCES = torch.tensor([[4, 5, 5, 4, END], [5, END, PAD, PAD, PAD], [4, 4, END, PAD, PAD]])


def train(data, run, *flags, status=0):
    return cli("train", "transformer", "--data", data, "--run", run, *SMALL, *flags, status=status)


def scores(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.tsv", pairs(1500))


@pytest.fixture(scope="module")
def trained(table):
    train(table, table.parent / "trained", "--schedule", "600 steps", "--batch-tokens", 192)
    return table.parent / "trained"


@pytest.fixture(scope="module")
def brief(table):
    train(table, table.parent / "brief", *BRIEF)
    return table.parent / "brief"


@pytest.fixture
def model():
    torch.manual_seed(3)
    return Transformer(6, width=8, heads=2, hidden=16, layers=(1, 2), dropout=0).double().requires_grad_(False)


def log_probability(model, source, tokens):
    """The score of an output with no cache, no batch and no padding."""
    targets = torch.tensor([[*tokens, END]])
    logits = model(source[source != PAD][None], previous_tokens(targets))
    logits[:, :, [PAD, START]] = -math.inf
    return float(logits.log_softmax(2).gather(2, targets[:, :, None]).sum())


def test_the_cache_changes_no_logit(model):
    prefix = torch.tensor([[START, 4, 5, 1]] * 3)
    decoder = Decoder(model, SOURCES)
    stepwise = [decoder.logits_after(token) for token in prefix.split(1, dim=1)]
    assert_same(torch.cat(stepwise, dim=1), model(SOURCES, prefix))


@pytest.mark.parametrize("penalty", [0, 1, 2])
def test_a_wide_beam_finds_the_best_of_all_outputs(model, penalty):
    limits = [3, 1, 2]
    found = beam_search(model, SOURCES, limits, beam=200, length_penalty=penalty)
    for source, limit, hypothesis in zip(SOURCES, limits, found, strict=True):
        outputs = [list(each) for length in range(limit + 1) for each in itertools.product([1, 4, 5], repeat=length)]
        score, best = max((log_probability(model, source, each) / (len(each) + 1) ** penalty, each) for each in outputs)
        assert hypothesis == (pytest.approx(score, abs=1e-5), best, True)


def test_a_beam_of_one_is_greedy(model):
    for source, hypothesis in zip(SOURCES, beam_search(model, SOURCES, [5] * 3, beam=1, length_penalty=1), strict=True):
        written = [START]
        while written[-1] != END and len(written) <= 5:
            logits = model(source[None], torch.tensor([written]))[0, -1]
            logits[[PAD, START]] = -math.inf
            written.append(int(logits.argmax()))
        assert hypothesis.tokens == [token for token in written[1:] if token != END]


def test_the_loss_is_pytorchs_label_smoothing_over_real_tokens(model):
    logits = model(SOURCES, previous_tokens(SOURCES)).transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, SOURCES, ignore_index=PAD, label_smoothing=0.2)
    assert_same(objective(model, (SOURCES, SOURCES), smoothing=0.2)["loss"].tensor(), expected)


@pytest.mark.parametrize("seed", range(5))
def test_packed_rows_give_the_gradient_of_padded_ones(model, seed):
    torch.manual_seed(seed)
    sources, targets = (
        torch.randint(1, 6, (9, time)) * (torch.arange(time) < torch.randint(1, time + 1, (9, 1))) for time in (5, 7)
    )
    logits = model.requires_grad_()(sources, previous_tokens(targets)).transpose(1, 2)
    padded = torch.nn.functional.cross_entropy(logits, targets, ignore_index=PAD, label_smoothing=0.2)
    packed = objective(model, (sources, targets), smoothing=0.2)["loss"].tensor()
    assert_same(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in (packed, padded)))


def test_a_search_finds_the_same_whatever_rows_end_beside_it(model):
    sources, limits = SOURCES.repeat(14, 1), [1 + number % 7 for number in range(42)]
    together = beam_search(model, sources, limits, beam=3, length_penalty=2)
    for source, limit, found in zip(sources[:21], limits, together, strict=False):
        [alone] = beam_search(model, source[None], [limit], beam=3, length_penalty=2)
        assert found == (pytest.approx(alone.score, abs=1e-5), alone.tokens, alone.ended)


def test_an_output_is_scored_against_its_closest_reference():
    outputs, references = ["a b c d", "e f g h i"], [["a b c d"], ["x", "e f g h i"]]
    assert error_rates(outputs, references, str.split) == {"token_error": 0, "sequence_error": 0}
    assert TranslationScores(references).of(outputs) == pytest.approx({"bleu": 100, "chrf": 100})


@pytest.mark.parametrize(("kinds", "longest"), [(3, 6), (600, 12), (4, 400)])
def test_the_memory_recalls_the_first_of_the_nearest_sources(kinds, longest):
    draw = random.Random(0)
    known, asked = (
        ["".join(chr(256 + draw.randrange(kinds)) for _ in range(draw.randint(1, longest))) for _ in range(count)]
        for count in (200, 30)
    )
    rows = [(Line("", 0, text), Line("", 0, f"of {text}")) for text in known]
    expected = [max(known, key=lambda text: LCSseq.similarity(text, each) / len(text + each)) for each in asked]
    assert recalled(rows, asked, list) == [f"of {text}" for text in expected]


def test_bleus_interval_narrows_with_more_sentences():
    outputs = random.Random(0).choices(["a b c d e", "a b c d x", "a x x d e"], k=600)
    few, many = (TranslationScores([["a b c d e"]] * count).with_intervals(outputs[:count]) for count in (20, 600))
    assert many["bleu_low"] < many["bleu"] < many["bleu_high"]
    assert many["bleu_high"] - many["bleu_low"] < (few["bleu_high"] - few["bleu_low"]) / 3
    assert TranslationScores([["a b c d e"]] * 3).with_intervals(["x"] * 3)["bleu_high"] > 0


def test_it_learns_to_reverse_lines_that_it_never_saw(trained):
    assert scores(trained)["sequence_error"] < 0.1
    assert scores(trained, "--beam", 1)["token_error"] < 0.05


def test_eval_scores_a_source_once_and_counts_unknown_references_as_errors(trained, tmp_path):
    rows = [("a b", "F F F"), ("a  b", "B A"), ("c d", "D never-seen")]
    result = scores(trained, "--data", write_pairs(tmp_path / "test.tsv", rows).parent)
    assert (result["token_error"], result["sequence_error"]) == (1 / 4, 1 / 2)


def test_predict_writes_a_line_for_each_line(trained, tmp_path, monkeypatch):
    text = unicodedata.normalize("NFD", "a b é d\r\n\r\nf c\r\n\r\n").encode("utf-16")
    (tmp_path / "in.txt").write_bytes(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert cli("predict", trained, "-", "d a").out == "D É B A\n\nC F\nA D\n"
    cli("predict", trained, tmp_path / "in.txt", "--beam", 1, "--out", tmp_path / "new" / "out.txt")
    assert (tmp_path / "new" / "out.txt").read_text(encoding="utf-8") == "D É B A\n\nC F\n"
    assert (
        "would be replaced" in cli("predict", trained, tmp_path / "in.txt", "--out", tmp_path / "in.txt", status=2).err
    )
    output, score = cli("predict", trained, "a b", "--scores").out.split("\t")
    assert output == "B A" and -1 < float(score) < 0


def test_a_wide_beam_searches_fewer_lines_at_once(trained, monkeypatch):
    shapes = []

    def watched(model, sources, *args, **options):
        shapes.append(sources.shape)
        return beam_search(model, sources, *args, **options)

    monkeypatch.setattr("samplewise.recipes.transformer.beam_search", watched)
    lines, hypotheses = ["a b c"] * 600, {}
    for beam in (4, 32):
        shapes.clear()
        assert cli("predict", trained, *lines, "--beam", beam).out == "C B A\n" * len(lines)
        hypotheses[beam] = beam * max(rows for rows, _ in shapes)
    assert hypotheses[32] <= hypotheses[4]
    # One line alone is then more than a batch should hold.
    assert cli("predict", trained, "a b c", "--beam", 3000).out == "C B A\n"


def test_predict_tells_of_unknown_tokens_and_refuses_long_lines(trained):
    done = cli("predict", trained, "a b", "a zebra")
    assert len(done.out.splitlines()) == 2 and "argument 2, line 1: 'zebra' is not in the vocabulary" in done.err
    assert "257 tokens, and the limit is 256" in cli("predict", trained, "a " * 257, status=2).err
    assert "missing.en does not exist" in cli("predict", trained, "missing.en", status=2).err


@pytest.mark.parametrize("split", [("--micro-batch", 3), ("--workers", 2)])
def test_any_split_gives_the_same_weights(table, brief, tmp_path, split):
    train(table, tmp_path, *BRIEF, *split)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(brief), rtol=0, atol=1e-4)


def test_columns_name_a_tables_sides(brief, tmp_path):
    (tmp_path / "wide.tsv").write_text("".join(f"{b}\tx\t{a}\n" for a, b in [("en", "de"), *pairs(1500)]))
    train(tmp_path / "wide.tsv", tmp_path / "run", *BRIEF, "--columns", "en", "de")
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(brief))


def test_aligned_files_as_people_save_them_give_the_same_bits_as_a_table(brief, tmp_path):
    for name, side in zip(["all.en", "all.de"], zip(*pairs(1500), strict=True), strict=True):
        (tmp_path / name).write_bytes(unicodedata.normalize("NFD", "\r\n\r\n".join(side)).encode("utf-16"))
    train(tmp_path, tmp_path / "run", *BRIEF, "--source", "en", "--target", "de")
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(brief))
    assert scores(tmp_path / "run") == scores(brief)


@pytest.mark.parametrize(
    "units", [("--tokens", "subwords", "--subwords", 30), ("--tokens", "characters", "--source-tokens", "subwords")]
)
def test_running_text_comes_back_with_its_spaces_and_punctuation(tmp_path, units):
    rows = [("Hello, dog!", "Hallo, Hund!"), ("Two dogs.", "Zwei Hunde.")]
    for part in ("train", "valid", "test"):
        write_pairs(tmp_path / f"{part}.tsv", rows)
    train(tmp_path, tmp_path / "run", "--schedule", "60 steps", "--validate-every", "60 steps", *units)
    assert cli("predict", tmp_path / "run", *dict(rows)).out == "Hallo, Hund!\nZwei Hunde.\n"


def test_a_fixed_vocabulary_is_kept_with_the_run(table, tmp_path):
    (tmp_path / "tokens.txt").write_text("b\nB\nunused\n")
    train(table, tmp_path / "run", *BRIEF, "--vocab", tmp_path / "tokens.txt")
    (tmp_path / "tokens.txt").unlink()
    assert len(weights_of(tmp_path / "run")["embedding.weight"]) == 7
    assert set(cli("predict", tmp_path / "run", "b a").out.split()) <= {"b", "B", "unused", "<unk>"}


def test_a_longer_corpus_costs_its_arrays_and_no_more(tmp_path):
    def peak_and_arrays(copies):
        settings = Settings(data=write_pairs(tmp_path / "pairs.tsv", pairs(500) * copies))
        parts = parts_of(sw.Run(settings, tmp_path, resumes=False))
        parts.remember()
        tracemalloc.start()
        examples = Tokenizer(learn_vocabulary(parts["train"], settings), settings).examples(parts["train"])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, sum(side.tokens.nbytes + side.offsets.nbytes for side in (examples.sources, examples.targets))

    peak_and_arrays(1)  # imports and caches
    (small_peak, small), (large_peak, large) = peak_and_arrays(1), peak_and_arrays(10)
    assert large == pytest.approx(10 * small, rel=0.01)
    assert large_peak - small_peak < 1.2 * (large - small)


def test_a_run_is_not_resumed_on_other_pairs(brief, tmp_path):
    other = write_pairs(tmp_path / "other.tsv", pairs(1500)[1:])
    assert "was trained on other data" in train(other, brief, *BRIEF, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-length", 3], "pairs.tsv, line "),
        (["--heads", 3], "a multiple of --heads=3"),
        (["--source", "en"], "give both"),
        (["--batch", 4, "--batch-tokens", 64], "give one"),
    ],
)
def test_a_mistake_touches_no_run(table, tmp_path, flags, message):
    assert message in train(table, tmp_path / "run", *flags, status=2).err
    assert not (tmp_path / "run").exists()
