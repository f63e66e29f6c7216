import gzip
import itertools
import json
import math
import shutil
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pysam
import pytest
import torch
from torch import nn

import samplewise as sw
from samplewise.formats.nanopore.layout import read_parts
from samplewise.formats.nanopore.sequences import encode, read_fasta, reverse_complement, spell
from samplewise.formats.nanopore.signals import Read, read_signals
from samplewise.recipes import basecaller
from samplewise.recipes.basecaller import compiled, crf, ctc, focal, objective
from samplewise.recipes.basecaller.calling import Caller
from samplewise.recipes.basecaller.decoding import decode, greedy, qualities
from samplewise.recipes.basecaller.genome import MARGIN, Genome
from samplewise.recipes.basecaller.learners import build_learners
from samplewise.recipes.basecaller.muon import orthogonalise
from samplewise.recipes.basecaller.normalisation import NORMALISATIONS, by_median, by_range
from samplewise.recipes.basecaller.scoring import Identities
from samplewise.recipes.basecaller.simulator import Simulator
from samplewise.recipes.basecaller.windows import Pad, ReadWindows
from tests.formats import nanopore_files as files
from tests.recipes.tiny.basecaller import SMALL
from tests.support import cli, logged, shared, weights_of

RANGE = NORMALISATIONS["range"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    files.write_data_set(folder := tmp_path_factory.mktemp("data"))
    return folder


def train(data, run, *flags, status=0):
    return cli("train", "basecaller", "--data", data, "--run", run, *SMALL, *flags, status=status)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    train(data, folder := tmp_path_factory.mktemp("run"), "--head", "ctc", "--schedule", "200 steps", "--lr", 0.02)
    return folder


def network(**settings):
    return basecaller.build_model(SimpleNamespace(settings=basecaller.Settings(**settings)))


def fastq(text):
    lines = text.splitlines()
    assert set(lines[2::4]) == {"+"} and list(map(len, lines[1::4])) == list(map(len, lines[3::4]))
    return {name.removeprefix("@"): call for name, *call in zip(lines[::4], lines[1::4], lines[3::4], strict=True)}


def test_it_learns_to_call_unseen_reads(run):
    metrics = json.loads(cli("eval", run, "--json").out)
    assert metrics["identity"] > 0.85 and metrics["reads"] == 3
    assert json.loads(cli("eval", run, "--json", "--split", "validation", "--beam", 1).out)["reads"] == 1
    assert logged(run)[-1]["metrics"]["edit_distance"] < 0.2
    assert (run / "pictures" / "test_calls.png").stat().st_size > 5000


def test_the_baseline_is_another_basecaller_or_else_chance(run, data, tmp_path):
    reads = shutil.copytree(data / "test_reads", tmp_path / "reads")
    assert 0.4 < json.loads(cli("eval", run, "--json", "--data", reads).out)["baseline_identity"] < 0.65
    shutil.copy(reads / "references.fasta", reads / "dorado_calls.fasta")
    finished = cli("eval", run, "--json", "--data", reads)
    assert json.loads(finished.out)["baseline_identity"] == 1 and "dorado_calls.fasta" in finished.err


def test_the_split_of_a_batch_does_not_matter(data, tmp_path):
    flags = ["--schedule", "4 steps", "--precision", "fp32"]
    train(data, tmp_path / "whole", *flags)
    train(data, tmp_path / "cut", *flags, "--micro-batch", 3)
    train(data, tmp_path / "shared", *flags, "--workers", 2)
    for other in ("cut", "shared"):
        torch.testing.assert_close(weights_of(tmp_path / other), weights_of(tmp_path / "whole"), rtol=0, atol=2e-5)


def test_bonitos_chunks_train_with_the_simulator_and_misfits_are_counted(data, tmp_path):
    reads = [files.squiggle(files.random_letters(70, seed), seed) for seed in range(8)]
    reads[0].edges = 2 * np.arange(69)  # 58 bases in 40 frames
    files.write_chunks(tmp_path / "set", reads)
    files.write_chunks(tmp_path / "set" / "validation", reads[:4])
    simulator = ["--genome", data / "reference/genome.fasta", "--pore-model", data / "pore_model/levels.tsv"]
    done = train(tmp_path / "set", tmp_path / "run", "--schedule", "2 epochs", "--simulated", 0.5, *simulator)
    assert "1 of 8 windows have too few frames" in done.err
    [*_, training, validation] = (line["metrics"] for line in logged(tmp_path / "run"))
    assert training["left_out"] >= 1 / 16 and validation["left_out"] == 1 / 4 and math.isfinite(validation["loss"])
    assert "--split valid" in cli("eval", tmp_path / "run", status=2).err


def test_a_model_json_sets_up_chirons_network_and_is_not_needed_again(data, tmp_path):
    table = {"rnn": {"layer_num": 1, "hidden_num": 6, "cell_type": "GRU"}, "opt_method": "Momentum", "fl_gamma": 2}
    (path := tmp_path / "model.json").write_text(json.dumps(table))
    settings = basecaller.Settings(model_json=path, width=7)
    assert (settings.model, settings.width, settings.optimizer, settings.focal_gamma) == ("gru", 7, "momentum", 2)
    flags = [
        "--model-json",
        path,
        "--channels",
        4,
        "--window",
        50,
        "--batch",
        4,
        "--until",
        "2 steps",
        "--max-grad-norm",
        5,
    ]
    cli("train", "basecaller", "--data", data, "--run", tmp_path / "run", *flags, "--clip-by", "tensor")
    assert weights_of(tmp_path / "run")["body.cells.weight_hh_l0_reverse"].shape == (3 * 6, 6)
    path.unlink()
    assert len(fastq(cli("predict", tmp_path / "run", data / "test_reads", "--window", 200).out)) == 3


def test_the_chiron_preset():
    assert [basecaller.Settings(preset="chiron", genome=genome).simulated for genome in (None, "g.fa")] == [0, None]
    model = network(preset="chiron")
    branches = [[each.weight.shape for each in block.branch if isinstance(each, nn.Conv1d)] for block in model.front]
    assert [[(shape[0], shape[2]) for shape in branch] for branch in branches] == [[(256, 1), (256, 3), (256, 1)]] * 3
    cells = model.body.cells
    assert (type(cells), cells.num_layers, cells.hidden_size, cells.bidirectional) == (nn.LSTM, 3, 100, True)

    model = nn.Linear(1, 1)
    [learner] = build_learners(model, basecaller.Settings(preset="chiron", schedule="100 steps", lr=1.0))
    trainer, rates = sw.Trainer(model, lambda model, batch: model(batch).mean(), learner), []
    for _ in range(100):
        trainer.step(torch.ones(2, 1))
        rates.append(round(float(learner.last_update["lr"]), 6))
    assert rates == [1] * 66 + [0.1] * 17 + [0.01] * 17


@pytest.mark.parametrize("preset", ["fast", "chiron"])
@pytest.mark.parametrize(("cell", "stride"), [("lstm", 4), ("gru", 5), ("none", 1)])
def test_lengths_follow_the_stride(preset, cell, stride):
    model = network(preset=preset, model=cell, stride=stride, width=4, channels=4, layers=2).eval()
    for samples in (1, 19, 20, 21):
        spare = model(torch.randn(2, samples)).shape[1] - math.ceil(samples / stride)
        assert spare in ((0, 1) if preset == "fast" else (0,))


def sequence_probabilities(posteriors):
    totals = Counter()
    for classes in itertools.product(range(5), repeat=len(posteriors)):
        sequence = tuple(base for base, _ in itertools.groupby(classes) if base)
        totals[sequence] += math.prod(frame[each] for frame, each in zip(posteriors, classes, strict=True))
    return totals


def test_the_loss_is_focal_ctc_over_the_windows_that_fit():
    model = network(head="ctc", width=4, layers=1, stride=4)
    batch = Pad(16)([(np.ones(9), encode("AA")), (np.ones(8), encode("AA"))])
    loss = -math.log(sequence_probabilities(model(batch.signal)[0, :3].exp().tolist())[1, 1])
    values = objective(model, batch, gamma=2)
    assert float(values["loss"]) == pytest.approx((1 - math.exp(-loss)) ** 2 * loss, rel=1e-5)
    assert values["left_out"].tolist() == [False, True]
    focal(perfect := torch.zeros((), requires_grad=True), 0.5).backward()
    assert perfect.grad.isfinite()


def test_muon_evens_out_the_singular_values_and_keeps_the_directions():
    left, right = (torch.linalg.qr(torch.randn(size, 4, dtype=torch.float64))[0] for size in (9, 4))
    [result] = orthogonalise((left * torch.tensor([30, 10, 3, 1]) @ right.T)[None])
    core = left.T @ result @ right
    torch.testing.assert_close(core, core.diag().diag())
    assert ((core.diag() - 1).abs() < 0.35).all()


def test_the_range_of_a_read_ignores_its_composition_its_spikes_and_its_pore():
    random, levels = np.random.default_rng(0), np.linspace(-2, 2, 9)
    even, skewed = (random.choice(levels, 5000, p=p / p.sum()) for p in (np.ones(9), np.linspace(1, 4, 9)))
    other = np.concatenate([levels, skewed, np.full(300, 15)]) * 80 + 500
    even = np.concatenate([levels, even])
    np.testing.assert_allclose([by_range(even)[:9], by_range(other)[:9]], [levels, levels], atol=1e-5)
    assert np.abs(by_median(even)[:9] - by_median(other)[:9]).max() > 0.3
    assert all(np.isfinite(by_range(np.array(odd))).all() for odd in ([], [3], [3, 3], [0] * 500 + [9], [1, 2]))


def test_fine_tuning_keeps_the_network_and_the_normalisation_of_its_origin(data, tmp_path):
    for name in ("", "validation"):
        files.write_chunks(tmp_path / "set" / name, [files.squiggle(files.random_letters(30, n)) for n in range(2)])
    flags = ["--until", "1 step", "--simulated", 0]
    train(tmp_path / "set", tmp_path / "old", *flags, "--state-bases", 2, "--activation", "silu")
    done = train(data, tmp_path / "new", *flags, "--init-from", tmp_path / "old")
    assert "all of them match" in done.err and "by each read's median" in done.err


def test_windows_are_cut_at_label_boundaries_and_drawn_anew(data):
    read = read_parts(data).train[0]
    windows, signal = ReadWindows([read], 100, RANGE, fresh=True), by_range(read.signal)
    batches = sw.Batches(windows, 64, shuffle=False, collate=list)
    starts = set()
    for epoch in range(4):
        for samples, bases in next(iter(batches.epoch(epoch))):
            [first] = [i for i, edge in enumerate(read.edges) if np.array_equal(signal[edge:][: len(samples)], samples)]
            assert bases.tolist() == read.bases[first:][: len(bases)].tolist()
            assert read.edges[first + len(bases)] - read.edges[first] == len(samples) <= 100
            starts.add(first)
    assert len(starts) > 2 * len(windows)


def test_the_simulator_leaves_out_what_held_out_reads_cover_on_either_strand(tmp_path):
    held_out, pieces = files.random_letters(200, seed=0), [files.random_letters(600, seed) for seed in range(1, 5)]
    other_strand = spell(reverse_complement(encode(held_out)))
    records = {"a": pieces[0] + held_out + pieces[1], "b": pieces[2] + other_strand + pieces[3] + "N" + "A" * 39}
    files.write_fasta(tmp_path / "g.fa", records)
    genome = Genome(tmp_path / "g.fa", [encode(held_out)], 40)
    assert (genome.left_out, genome.usable) == (2 * (200 + 2 * MARGIN), 4 * (600 - MARGIN))
    kept = " ".join([pieces[0][:100], pieces[1][-100:], pieces[2][:100], pieces[3][-100:]])
    np.random.seed(0)
    strands = Counter((spell(d := genome.draw()) in kept, spell(reverse_complement(d)) in kept) for _ in range(500))
    assert set(strands) == {(True, False), (False, True)}
    with pytest.raises(sw.UserError, match="--simulated 0"):
        Genome(tmp_path / "g.fa", [encode(held_out)], 101)


def test_training_holds_out_both_the_validation_and_the_test_region(data, tmp_path):
    covered = 4399 + 100 - 4001 + 2 * MARGIN  # the reads' labels run from 4,001 to 4,499
    assert f"leaving out {covered:,} " in train(data, tmp_path, "--until", "1 step").err


def test_the_real_genome_loses_the_held_out_region():
    data = shared("data", "nanopore_ecoli_r94")
    references = read_fasta(data / "test_reads" / "references.fasta").values()
    genome = Genome(data / "reference" / "ecoli_k12_mg1655.fasta.gz", references, 100)
    assert not genome._bases[516_631:526_248].any() and genome.usable > 4_600_000


def test_simulated_signal_has_the_levels_of_its_bases(data, tmp_path):
    table, genome, reads = data / "pore_model/levels.tsv", data / "reference/genome.fasta", read_parts(data).train
    files.write_chunks(tmp_path, [files.squiggle(files.random_letters(30, seed)) for seed in range(2)])
    np.random.seed(0)
    for real in (reads, read_parts(tmp_path, tmp_path).train):
        windows = [Simulator(table, genome, [], real, 30, RANGE).draw() for _ in range(40)]
        assert np.corrcoef([(np.median(signal[1:3]), bases[0]) for signal, bases in windows], rowvar=False)[0, 1] > 0.8
    files.write_levels(tmp_path / "other.tsv", {kmer: -level for kmer, level in files.LEVELS.items()})
    with pytest.raises(sw.UserError, match="does not describe these reads"):
        Simulator(tmp_path / "other.tsv", genome, [], reads, 30, RANGE)


def test_a_wide_beam_finds_what_brute_force_does():
    posteriors = np.random.default_rng(0).dirichlet([1.5, 1, 1, 0.3, 0.3], (40, 4))
    best = [sequence_probabilities(row).most_common(1)[0][0] for row in posteriors.tolist()]
    assert [tuple(path[path > 0]) for path in (decode(row, 341) for row in posteriors)] == best
    assert [tuple(path[path > 0]) for path in greedy(posteriors)] != best


def plain_beam_search(posteriors, width):
    beam = {(): (1.0, 0.0)}
    for frame in posteriors:
        in_blank, in_base = Counter(), Counter()
        for prefix, (blank, base) in beam.items():
            in_blank[prefix] += (blank + base) * frame[0]
            in_base[prefix] += base * frame[prefix[-1]] if prefix else 0
            for each in range(1, 5):
                in_base[*prefix, each] += (blank if prefix[-1:] == (each,) else blank + base) * frame[each]
        beam = {prefix: (in_blank[prefix], in_base[prefix]) for prefix, _ in (in_blank + in_base).most_common(width)}
    return max(beam, key=lambda prefix: sum(beam[prefix]))


def test_a_narrow_beam_over_segments_of_reads_agrees_with_the_textbook_search():
    reads = [np.random.default_rng(frames).dirichlet([0.4] * 5, frames) for frames in (0, 1, 50, 120)]
    assert [tuple(path[path > 0]) for path in (decode(read, 4) for read in reads)] == [
        plain_beam_search(read, 4) for read in reads
    ]
    path = decode(np.concatenate([reads[3], np.eye(5)[:1], reads[2]]), 4)
    assert tuple(path[path > 0]) == plain_beam_search(reads[3], 4) + plain_beam_search(reads[2], 4)


def test_qualities_fall_with_the_posteriors():
    posteriors = np.array([[0, 1, 0, 0, 0], [0, 0, 0.99, 0.01, 0], [0, 0, 0, 0.5, 0.5]])
    first, second, third = qualities(posteriors, greedy(posteriors))
    assert first > second > third > 0


class Pointwise(nn.Module):
    """A frame depends on one sample alone, so windows must make no difference."""

    stride, is_crf = 3, False

    def __init__(self):
        super().__init__()
        self.weights, self.batches = nn.Parameter(torch.arange(5.0)), []

    def forward(self, signal):
        self.batches.append(len(signal))
        return torch.sin(signal[:, :: self.stride, None] * self.weights).log_softmax(-1)


@pytest.mark.parametrize(("window", "overlap"), [(30, 0), (31, 10), (30, 29)])
def test_stitched_frames_are_those_of_the_whole_read(window, overlap):
    model, random = Pointwise(), np.random.default_rng(0)
    reads = [Read(str(size), random.normal(size=size)) for size in (2, 29, 30, 0, 31, 200, 61)]
    stitched = list(Caller(model, RANGE, 1, window, overlap, batch=4).posteriors(reads))
    assert set(model.batches[:-1]) == {4} and [read.id for read, _ in stitched] == [read.id for read in reads]
    for read, posteriors in stitched:
        whole = model(torch.from_numpy(by_range(read.signal))[None])[0].exp().detach()
        np.testing.assert_allclose(posteriors, whole, atol=1e-6)


@pytest.mark.parametrize(("samples", "count"), [(0, 4000), (30_000, 100)])
def test_reads_are_let_go_as_they_are_called(samples, count):
    alive, signal = weakref.WeakValueDictionary(), np.random.default_rng(0).normal(size=30_000)

    def reads():
        for number in range(count):
            alive[number] = read = Read(str(number), signal[: samples if number else 10])
            yield read

    held = [len(alive) for _ in Caller(Pointwise(), RANGE, 1).calls(reads())]
    assert len(held) == count and max(held) < count / 3


def test_scores_count_each_kind_of_error_and_not_the_adapters():
    truth = "ACGTTGCATCGGATCTAGCTAGGACTTCAG"
    called = "CCCC" + truth[:5] + "A" + truth[6:12] + "CC" + truth[12:20] + truth[21:] + "TTTT"
    scores = Identities()
    scores.add(encode(called), np.full(len(called), 7), encode(truth))
    rates = {"identity": 28, "mismatch_rate": 1, "insertion_rate": 2, "deletion_rate": 1}
    of_one_read = {"reads": 1, "identity_low": 0, "identity_high": 1}
    assert scores.metrics() == {name: count / 32 for name, count in rates.items()} | of_one_read
    assert (scores.bases[7], scores.errors[7]) == (31, 3)


def test_every_container_gives_the_same_calls_as_fastq_fasta_and_rna(run, data, tmp_path):
    signals = {read.id: read.signal for read in read_signals(data / "test_reads" / "reads.fast5")}
    files.write_pod5(tmp_path / "reads.pod5", signals)
    calls = fastq(cli("predict", run, data / "test_reads").out)
    assert list(calls) == list(signals) and all(len(letters) > 80 for letters, _ in calls.values())
    cli("predict", run, tmp_path / "reads.pod5", "--out", tmp_path / "calls.fastq.gz")
    assert fastq(gzip.decompress((tmp_path / "calls.fastq.gz").read_bytes()).decode()) == calls
    cli("predict", run, tmp_path, "--out", tmp_path / "calls.fa")
    assert (tmp_path / "calls.fa").read_text() == "".join(f">{name}\n{call[0]}\n" for name, call in calls.items())
    as_rna = {name: [letters[::-1].replace("T", "U"), scores[::-1]] for name, (letters, scores) in calls.items()}
    assert fastq(cli("predict", run, tmp_path, "--rna").out) == as_rna

    files.write_multi_fast5(tmp_path / "rna.fast5", signals, experiment="rna")
    assert "is marked as RNA" in cli("predict", run, tmp_path / "rna.fast5", status=2).err


def test_a_bam_holds_the_calls_and_where_they_lie_in_the_signal(run, data, tmp_path):
    shutil.copy(data / "test_reads" / "reads.fast5", tmp_path)
    (tmp_path / "no @ bases.signal").write_text("")
    calls = fastq(cli("predict", run, tmp_path).out)
    cli("predict", run, tmp_path, "--out", tmp_path / "calls.bam")
    empty, *records = pysam.AlignmentFile(tmp_path / "calls.bam", check_sq=False)
    assert (empty.query_name, empty.query_sequence) == ("no___bases", None)
    for record, read in zip(records, read_signals(tmp_path / "reads.fast5"), strict=True):
        assert record.is_unmapped and [record.query_sequence, record.qual] == calls[record.query_name]
        stride, *moves = record.get_tag("mv")
        assert (sum(moves), len(moves)) == (record.query_length, math.ceil(len(read.signal) / stride))
        assert record.get_tag("ns") == len(read.signal)
    assert "not printed" in cli("predict", run, tmp_path, "--format", "bam", status=2).err


def test_a_crf_learns_from_a_mapped_run_and_knows_its_chemistry(tmp_path):
    files.write_run(tmp_path / "data")
    run, flags = tmp_path / "run", ["--schedule", "200 steps", "--lr", 0.02]
    assert "R9.4.1 at 4,000" in train(tmp_path / "data", run, *flags).err
    metrics = json.loads(cli("eval", run, "--json").out)
    assert metrics["identity"] > 0.8 and metrics["baseline_identity"] == pytest.approx(117 / 118)
    for name, other, warning in [
        ("same", {"flow_cell": "FLO-PRO002", "sample_rate": 4012}, None),
        ("unknown", {"flow_cell": ""}, None),
        ("pore", {"flow_cell": "FLO-MIN114"}, "are from R10.4.1 at 4,000"),
        ("rate", {"sample_rate": 5000}, "are from R9.4.1 at 5,000"),
    ]:
        files.write_pod5(path := tmp_path / f"{name}.pod5", {files.read_id(n): [1, 5, 3] for n in (0, 1)}, **other)
        assert cli("predict", run, path, status=2 * bool(warning)).err.count(warning or "are from") == bool(warning)


def test_a_flag_names_the_chemistry_of_files_that_have_none(data, tmp_path):
    train(data / "chiron", tmp_path / "run", "--until", "1 step", "--flow-cell", "flo-min114")
    files.write_pod5(tmp_path / "reads.pod5", {files.read_id(0): [1, 5, 3]})
    assert "was trained on R10.4.1," in cli("predict", tmp_path / "run", tmp_path / "reads.pod5", status=2).err


def test_the_crfs_loss_and_gradient_are_those_of_all_its_paths():
    logits = torch.randn(3, 5, 256, dtype=torch.float64, requires_grad=True)
    scores = crf.bounded(logits)
    rows, frames, expected = [encode("CGTT"), encode("G"), encode("ACGTA")], [5, 2, 4], []
    for row, bases, count in zip(scores, rows[:2], frames, strict=False):
        paths = np.array(list(itertools.product(range(5), repeat=count)))  # 0 stays
        states, totals = np.arange(64)[:, None], 0
        for frame, base in zip(row, paths.T, strict=False):
            moves = (4 * states + base - 1) % 256
            totals = totals + frame[moves] * torch.tensor(base > 0)
            states = np.where(base > 0, moves % 64, states)
        true = totals[:, [path[path > 0].tolist() == bases.tolist() for path in paths]]
        expected.append(totals.logsumexp((0, 1)) - true.mean(0).logsumexp(0) - math.log(64))
        assert expected[-1] >= totals.logsumexp((0, 1)) - true.logsumexp((0, 1)) > 0
    batch = Pad(1)([(np.zeros(1), bases) for bases in rows])
    losses, expected = crf.loss(logits, torch.tensor(frames), batch.bases, batch.lengths), torch.stack(expected)
    torch.testing.assert_close(losses, torch.cat([expected, torch.zeros(1)]))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (losses, expected)))


def assert_same_losses(loss, outputs, *labels):
    """Float32 takes the compiled kernels, and float64 the recursions in PyTorch."""
    results, weights = [], torch.rand(len(outputs))
    for dtype in (torch.float32, torch.float64):
        losses = loss(leaf := outputs.to(dtype).clone().requires_grad_(), *labels)
        results.append((losses.double(), torch.autograd.grad((losses * weights).sum(), leaf)[0].double()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


def ctc_of_logits(logits, *labels):
    return ctc.loss(logits.log_softmax(-1), *labels)


@pytest.mark.parametrize("outputs", [5, 16, 256, 1024])
@pytest.mark.parametrize("spread", [0.1, 2, 20])
def test_the_compiled_losses_agree_with_pytorchs(outputs, spread):
    torch.manual_seed(outputs)
    logits, bases = spread * torch.randn(7, 60, outputs), torch.randint(1, 5, (7, 25))
    frames, lengths = torch.tensor([60, 60, 1, 1, 50, 9, 31]), torch.tensor([25, 2, 1, 0, 0, 5, 16])
    if outputs > 5:
        lengths[4:6] = torch.tensor([1, 10])  # too many for its frames
    assert_same_losses(ctc_of_logits if outputs == 5 else crf.loss, logits, frames, bases, lengths)


@pytest.mark.parametrize(("head", "outputs"), [("ctc", 5), ("crf", 16)])
def test_labels_too_unlikely_for_scaled_probabilities_get_their_loss_from_logarithms(head, outputs):
    logits = torch.zeros(1, 1200, outputs)
    logits[:, :, 1:] = -12  # no base at all, where the labels have one at every other frame
    labels = torch.tensor([1200]), torch.tensor([[1, 2, 3, 4] * 150]), torch.tensor([600])
    assert compiled.losses(head, logits, *labels) is None
    loss = ctc_of_logits if head == "ctc" else crf.loss
    assert float(loss(logits, *labels)) == pytest.approx(float(loss(logits.double(), *labels)), rel=1e-4)
    assert loss(torch.full_like(logits, torch.nan), *labels).isnan().all()


@pytest.mark.parametrize("outputs", [16, 1024])
def test_the_compiled_decoder_agrees_with_pytorchs_on_any_number_of_threads(outputs, monkeypatch):
    torch.manual_seed(0)
    logits, frames = torch.randn(4, 40, outputs) - 0.5, torch.tensor([40, 1, 17, 40])
    is_real = torch.arange(40) < frames[:, None]
    paths, sureness = crf.best_calls(logits, frames)
    expected = [each[is_real] for each in crf.best_calls(logits.double(), frames)]
    torch.testing.assert_close([paths[is_real], sureness[is_real].double()], expected, rtol=1e-4, atol=1e-6)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(crf.best_calls(logits, frames), (paths, sureness), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_crf_calls_a_repeat_with_no_blank_between(dtype):
    logits = torch.full((1, 5, 256), -9, dtype=dtype)
    for frame, kmer in {0: "0123", 2: "1233", 3: "2333", 4: "3331"}.items():
        logits[0, frame, int(kmer, 4)] = 9
    path, posteriors = crf.best_calls(logits, torch.tensor([5]))
    assert spell(path[0].numpy()) == "TNTTC" and posteriors.min() > 0.9


def test_damaged_files_are_passed_over_and_odd_reads_get_a_record(run, data, tmp_path):
    shutil.copy(data / "test_reads" / "reads.fast5", tmp_path / "z.fast5")
    (tmp_path / "cut.fast5").write_bytes((tmp_path / "z.fast5").read_bytes()[:3000])
    (tmp_path / "not.pod5").write_text("hello")
    for name, text in {"empty": "", "flat": "500 " * 5000, "short": "500 620 480"}.items():
        (tmp_path / f"{name}.signal").write_text(text)
    done = cli("predict", run, tmp_path, "--out", tmp_path / "calls.fastq", status=2)
    assert "cut.fast5 cannot be read" in done.err and "not.pod5 cannot be read" in done.err and "samples/s" in done.err
    calls = fastq((tmp_path / "calls.fastq").read_text())
    assert len(calls) == 6 and calls["empty"] == calls["flat"] == ["", ""]
    assert fastq(cli("predict", run, tmp_path, "--skip-bad").out) == calls


def test_mistakes_are_refused_before_anything_is_written(run, data, tmp_path):
    assert "--genome" in train(data / "chiron", tmp_path / "run", "--simulated", 0.5, status=2).err
    assert "--stride 50" in train(data, tmp_path / "run", "--stride", 50, status=2).err
    reads = data / "test_reads" / "reads.fast5"
    for out in (reads, tmp_path / "calls.cram", tmp_path / "calls.bam.gz", tmp_path / "calls.fastq.bz2"):
        problem = "is an input" if out == reads else "is not a file name for calls"
        assert problem in cli("predict", run, reads, "--out", out, status=2).err
    assert "named as FASTQ" in cli("predict", run, reads, "--out", tmp_path / "a.fq", "--format", "fasta", status=2).err
    assert "raw reads, such as reads.fast5, and no labels" in train(reads.parent, tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()
    shutil.copytree(data / "test_reads", tmp_path / "test")
    files.write_fasta(tmp_path / "test" / "references.fasta", {"stranger": "ACGT"})
    assert "'stranger' has no read" in cli("eval", run, "--data", tmp_path / "test", status=2).err
