import gzip
import json
import pickle
import tarfile

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samplewise import UserError
from samplewise.formats import limits, policy
from samplewise.formats.nanopore.bonito import Chunks
from samplewise.formats.nanopore.chiron import read_pairs
from samplewise.formats.nanopore.layout import read_parts
from samplewise.formats.nanopore.levels import read_levels
from samplewise.formats.nanopore.model_json import read_model_json
from samplewise.formats.nanopore.sequences import read_fasta, spell
from samplewise.formats.nanopore.signals import read_signals
from tests.formats import nanopore_files as files
from tests.support import shared

READS = [files.squiggle(files.random_letters(30, seed), seed) for seed in range(3)]
SIGNALS = {files.read_id(number): read.signal.tolist() for number, read in enumerate(READS)}
MODEL_JSON = {
    "cnn": {"model": "dna_model1"},
    "rnn": {"layer_num": 2, "hidden_num": 8, "cell_type": "GRU", "layer_type": "normal"},
    "opt_method": "RMSProp",
    "fl_gamma": 2,
}


def signals_of(path, **options):
    return {read.id: read.signal.tolist() for read in read_signals(path, **options)}


def write_archive(path, mode="w"):
    for name, read in zip(("train/a", "valid/b", "test/c"), READS, strict=True):
        files.write_pair(path.parent / ".loose" / name, read)
    with tarfile.open(path, mode) as archive:
        archive.add(path.parent / ".loose", "set")


def test_each_container_gives_the_samples_that_were_written(tmp_path):
    signals = SIGNALS | {files.read_id(9): []}
    files.write_pod5(tmp_path / "a.pod5", signals)
    files.write_multi_fast5(tmp_path / "gzip.fast5", signals)
    files.write_multi_fast5(tmp_path / "vbz.FAST5", signals, vbz=True)
    for path in tmp_path.iterdir():
        assert signals_of(path) == signals
    files.write_single_fast5(tmp_path / "one.fast5", [1, 2], name="its-id")
    files.write_single_fast5(tmp_path / "old.fast5", [1, 2])
    assert signals_of(tmp_path / "one.fast5") == {"its-id": [1, 2]}
    assert signals_of(tmp_path / "old.fast5") == {"old": [1, 2]}


def test_files_say_whether_they_hold_rna(tmp_path):
    files.write_pod5(tmp_path / "rna.pod5", SIGNALS, kit="sqk-rna002")
    files.write_pod5(tmp_path / "dna.pod5", SIGNALS)
    files.write_multi_fast5(tmp_path / "rna.fast5", SIGNALS, experiment="rna")
    files.write_multi_fast5(tmp_path / "dna.fast5", SIGNALS)
    for path in tmp_path.iterdir():
        assert {read.is_rna for read in read_signals(path)} == {path.stem == "rna"}


@pytest.mark.parametrize("name", ["reads.pod5", "multi_gzip.fast5", "multi_vbz.fast5", "fast5_single"])
def test_files_from_oxford_nanopores_own_tools(name):
    path = shared("data", "nanopore_ecoli_r94", "test_reads", name)
    expected = json.loads(path.with_name("expected.json").read_text())
    reads = [read for file in (path.iterdir() if path.is_dir() else [path]) for read in read_signals(file)]
    assert {read.id: (len(read.signal), read.signal.sum(), read.is_rna) for read in reads} == {
        name: (facts["samples"], facts["raw_sum"], False) for name, facts in expected.items()
    }


def test_the_old_fast5_layout_agrees_with_chirons_export():
    path = shared("data", "formats", "nanopore", "chiron_read1.fast5")
    assert signals_of(path) == signals_of(path.with_suffix(".signal"))
    assert sum(signals_of(path)["chiron_read1"]) == 27_656_214


def test_a_read_that_claims_more_than_it_holds_is_passed_over_and_the_others_come(tmp_path):
    files.write_multi_fast5(path := tmp_path / "reads.fast5", SIGNALS)
    with h5py.File(path, "r+") as file:
        file[f"read_{files.read_id(0)}/Raw/Signal"].resize((10**12,))
        file[f"read_{files.read_id(1)}/Raw/Signal"].resize((10**6,))
    errors = []
    assert list(signals_of(path, on_damage=errors.append)) == [files.read_id(2)]
    assert "the limit is" in str(errors[0]) and "more than the file holds" in str(errors[1])
    with pytest.raises(UserError, match=f"reads.fast5, read read_{files.read_id(0)}"):
        signals_of(path)


def test_a_wrong_offset_in_a_pod5_table_does_not_end_the_process(tmp_path):
    files.write_pod5(path := tmp_path / "reads.pod5", SIGNALS)
    offsets = np.arange(4, dtype="<i4").tobytes()  # where each read's one row of signal is listed
    before, found, after = path.read_bytes().rpartition(offsets + np.arange(3, dtype="<i8").tobytes())
    path.write_bytes(before + np.array([0, 10**9], "<i4").tobytes() + found[8:] + after)
    with pytest.raises(UserError, match=r"reads\.pod5 cannot be read .*[Oo]ffset"):
        signals_of(path)


@pytest.mark.parametrize("content", [b"1 2 -3", b"1\r\n2\r\n-3\r\n\r\n", "1\t2.0\n-3".encode("utf-16")])
def test_signal_text_as_people_save_it(tmp_path, content):
    (tmp_path / "r.signal").write_bytes(content)
    assert signals_of(tmp_path / "r.signal") == {"r": [1, 2, -3]}


def test_a_long_signal_text_is_cut_between_numbers_only(tmp_path):
    signal = np.random.default_rng(0).integers(0, 9999, 300_000).tolist()
    (path := tmp_path / "r.signal").write_text(" ".join(map(str, signal)))
    assert signals_of(path) == {"r": signal}
    path.write_text(path.read_text() + " nan")
    with pytest.raises(UserError, match="sample 300001: 'nan' is not a number"):
        signals_of(path)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("0 2 A\n2 4 N\n", "line 2: '2 4 N' is not a label"),
        ("0 2 A\n1 4 C\n", "line 2: the samples 1 to 4 run backwards or overlap"),
        ("0 2 A\n2 9 C\n", "ends at sample 9, but its .signal file has 4"),
        ("", "labels no sample"),
        (None, "r.signal has no .label file"),
    ],
)
def test_wrong_labels_are_refused(tmp_path, labels, message):
    (tmp_path / "r.signal").write_text("1 2 3 4")
    if labels is not None:
        (tmp_path / "r.label").write_text(labels)
    with pytest.raises(UserError, match=message):
        read_pairs(tmp_path)


def test_an_archive_is_split_by_its_folders(tmp_path):
    write_archive(tmp_path / "set.tar.bz2", "w:bz2")
    parts = read_parts(tmp_path)
    for [read], written in zip((parts.train, parts.valid, parts.test), READS, strict=True):
        assert spell(read.bases) == written.letters
        assert (read.signal.tolist(), read.edges.tolist()) == (written.signal.tolist(), written.edges.tolist())


def test_an_archive_that_ends_between_two_reads_is_refused(tmp_path):
    write_archive(path := tmp_path / "set.tar")
    with tarfile.open(path) as archive:
        end = archive.getmember("set/valid").offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(UserError, match="not a complete tar archive"):
        read_pairs(path)


def test_validation_is_a_folder_or_is_left_to_the_recipe(tmp_path):
    for number in range(40):
        files.write_pair(tmp_path / "pairs" / f"r{number}", READS[0])
    parts = read_parts(tmp_path / "pairs")
    assert (len(parts.train), len(parts.valid)) == (40, 0)
    assert len({read.path for read in [*parts.train, *parts.valid]}) == 40

    files.write_chunks(tmp_path / "chunks", READS)
    assert len(read_parts(tmp_path / "chunks", tmp_path / "pairs").valid) == 40
    files.write_chunks(tmp_path / "chunks" / "validation", READS[:2])
    assert len(read_parts(tmp_path / "chunks").valid) == 2


def test_the_summary_that_bonito_saves_names_the_read_of_each_chunk(tmp_path):
    files.write_chunks(tmp_path, READS * 40)
    assert read_parts(tmp_path).train.read_ids() is None
    rows = [f"a.pod5\t{files.read_id(row % 40)}:{row // 40 + 1}:3\n" for row in range(120)]
    (tmp_path / "calls_summary.tsv").write_text("".join(["filename\tread_id\n", *rows]))
    some = pickle.loads(pickle.dumps(read_parts(tmp_path).train.subset(np.array([1, 2, 41]))))
    assert some.read_ids() == [str(files.read_id(number)) for number in (1, 2, 1)]


def test_bad_chunks_and_reads_are_listed_together_or_left_out(tmp_path):
    files.write_chunks(tmp_path / "chunks", READS)
    np.load(tmp_path / "chunks/chunks.npy", mmap_mode="r+")[0, 5] = np.nan
    np.load(tmp_path / "chunks/references.npy", mmap_mode="r+")[2, 0] = 9
    for name, read in zip("abc", READS, strict=True):
        files.write_pair(tmp_path / "pairs" / name, read)
    (tmp_path / "pairs/a.signal").write_text("1 two 3")
    (tmp_path / "pairs/c.label").unlink()
    with pytest.raises(UserError, match=r"(?s)2 of 3 chunks.*row 0: a sample.*row 2: it does not"):
        Chunks(tmp_path / "chunks")
    with pytest.raises(UserError, match=r"(?s)2 of 3 reads.*'two'.*no .label file"):
        read_pairs(tmp_path / "pairs")
    with policy.reading(skip_bad=True):
        ((_, bases),), (read,) = Chunks(tmp_path / "chunks"), read_pairs(tmp_path / "pairs")
    assert READS[1].letters.startswith(spell(bases)) and spell(read.bases) == READS[1].letters
    np.testing.assert_array_equal(read.signal, READS[1].signal)


def test_an_archive_cannot_unpack_to_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_UNPACKED", 1000)
    (tmp_path / "a.signal").write_bytes(b"1 " * 500_000)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.signal", "a.signal")
    with pytest.raises(UserError, match="--raise-limits"):
        read_pairs(tmp_path / "a.tar.gz")


def test_files_in_another_format_are_called_what_they_are(tmp_path):
    files.write_pod5(tmp_path / "a.pod5", SIGNALS)
    (tmp_path / "a.tar").write_text("<html>")
    (tmp_path / "a.fasta").write_text("@read\nAC\n+\n!!\n")
    for read, path, message in [
        (signals_of, (tmp_path / "a.pod5").rename(tmp_path / "a.fast5"), "is a POD5 file"),
        (read_parts, tmp_path / "a.fast5", "is a POD5 file"),
        (read_parts, tmp_path / "a.tar", "is a web page"),
        (read_fasta, tmp_path / "a.fasta", "is FASTQ"),
    ]:
        with pytest.raises(UserError, match=message):
            read(path)


def test_reads_beside_the_training_folder_are_not_trained_on(tmp_path):
    for folder in ("train", "dev", "eval"):
        files.write_pair(tmp_path / folder / "r", READS[0])
    parts = read_parts(tmp_path, validation=tmp_path / "eval")
    assert [str(read.path) for read in parts.train] == ["train/r"]
    with pytest.warns(UserWarning, match="such as eval/r, lie outside"):
        assert [str(read.path) for read in read_parts(tmp_path).valid] == ["dev/r"]


def test_chunks_stay_on_disk(tmp_path):
    files.write_chunks(tmp_path, READS)
    chunks = Chunks(tmp_path)
    assert READS[1].letters.startswith(spell(chunks[1][1])) and len(chunks[1][1]) > 10
    np.load(tmp_path / "chunks.npy", mmap_mode="r+")[1] = 3
    assert set(chunks[1][0]) == {3}
    assert len(pickle.dumps(chunks)) < 500


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("chunks", np.zeros((3, 120), np.int16), "normalised floats"),
        ("chunks", np.zeros((2, 120)), r"\[2, 3, 3\] rows"),
        ("references", np.full((3, 120), 5), "row 0"),
        ("reference_lengths", np.array([1, 1, 500]), "row 2: it does not begin with the 500 bases"),
    ],
)
def test_wrong_chunks_are_refused(tmp_path, name, array, message):
    files.write_chunks(tmp_path, READS)
    np.save(tmp_path / f"{name}.npy", array)
    with pytest.raises(UserError, match=message):
        Chunks(tmp_path)


def test_fasta_may_be_wrapped_masked_and_gzipped(tmp_path):
    (path := tmp_path / "g.fa.gz").write_bytes(gzip.compress(b">a note\r\nACgt\r\nNRu\r\n\r\n>b\r\nT"))
    assert {name: spell(bases) for name, bases in read_fasta(path).items()} == {"a": "ACGTNNT", "b": "T"}
    (path := tmp_path / "g.fa").write_text(">a\nAC\n>a\nGT\n")
    with pytest.raises(UserError, match="line 3: a second record"):
        read_fasta(path)


@pytest.mark.parametrize(
    "text",
    [
        "#model x\nkmer\tlevel_mean\tsd\nT\t4\t0\nA\t1\t0\nC\t2\t0\nG\t3\t0\n",
        "level_mean; kmer\n1; A\n2; C\n3; G\n4; T\n",
        "A 1\nC 2\nG 3\nU 4\n",
        '"kmer","sd","level_mean"\n"A",0,1\n"C",0,2\n"G",0,3\n"T",0,4\n',
    ],
)
def test_level_tables(tmp_path, text):
    (path := tmp_path / "levels.tsv").write_text(text)
    assert read_levels(path).means.tolist() == [1, 2, 3, 4]
    path.write_text("\n".join(text.splitlines()[:-1]))
    with pytest.raises(UserError, match="3 k-mers of 4"):
        read_levels(path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"rnn": {"cell_type": "BNLSTM"}}, "rnn.cell_type = 'BNLSTM' is not supported"),
        ({"cnn": {"model": "rna_model3"}}, "cnn.model = 'rna_model3' is not supported"),
        ({"opt_method": "Lion"}, "opt_method = 'Lion' is not supported"),
        ({"rnn": {"hidden_num": 2.5}}, "rnn.hidden_num = 2.5 is out of range"),
        ({"fl_gama": 2}, "did you mean 'fl_gamma'"),
    ],
)
def test_what_a_model_json_asks_for_and_we_lack_is_refused_by_name(tmp_path, table, message):
    (path := tmp_path / "model.json").write_text(json.dumps(table))
    with pytest.raises(UserError, match=message):
        read_model_json(path)


DAMAGED = {
    "a.fast5": (lambda path: files.write_multi_fast5(path, SIGNALS), signals_of),
    "a.pod5": (lambda path: files.write_pod5(path, SIGNALS), signals_of),
    "a.signal": (lambda path: files.write_pair(path, READS[0]), signals_of),
    "a.label": (lambda path: files.write_pair(path, READS[0]), lambda path: read_pairs(path.parent)),
    "a.tgz": (lambda path: write_archive(path, "w:gz"), read_pairs),
    "references.npy": (lambda path: files.write_chunks(path.parent, READS), lambda path: Chunks(path.parent)[0]),
    "a.fasta": (lambda path: files.write_fasta(path, {"a": "ACGT", "b": "GG"}), read_fasta),
    "a.tsv": (files.write_levels, read_levels),
    "a.json": (lambda path: path.write_text(json.dumps(MODEL_JSON)), read_model_json),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_gives_a_result_or_a_message_that_names_the_place(tmp_path, name):
    write, read = DAMAGED[name]
    write(path := tmp_path / name)
    whole = path.read_bytes()
    assert read(path)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, len(whole)), st.binary(max_size=4), st.booleans())
    def check(place, patch, is_cut):
        path.unlink()  # a reader may still have the old file mapped
        path.write_bytes(whole[:place] + patch + (b"" if is_cut else whole[place + len(patch) :]))
        try:
            read(path)
        except UserError as error:
            assert str(tmp_path) in str(error)

    check()
