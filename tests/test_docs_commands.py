"""The manual's shell commands run, page by page, for one step and on stand-ins for the data and the hub's models."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from samplewise.example_data.catalog import SETS
from tests import stand_ins
from tests.manual import PAGES, bash, blocks
from tests.support import cli, logged, shared

OWN_TESTS = ("walk-through", "stores", "workers")
"""Pages whose commands need more than stand-ins. The walk-through's test is in test_docs.py."""


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def commands_on(page):
    return [shlex.split(line, comments=True)[1:] for line in shell_lines(page) if line.startswith("samplewise ")]


def run(command, *words):
    if command == "data" and words:
        assert words[0] in SETS
        stand_ins.SETS[words[0]](Path("data", words[0]))
        return
    for word in words:
        if (write := stand_ins.INPUTS.get(word)) and not Path(word).exists():
            write(Path(word))
    until = ["--until", "1 step"] * (command == "train")
    done = cli(command, *words, *until)
    assert Path(words[words.index("--out") + 1]).exists() if "--out" in words else done.out or done.err
    if "--json" in words:
        assert any(name.startswith("baseline_") for name in json.loads(done.out))


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_on(page) and page.stem not in OWN_TESTS], ids=lambda page: page.stem
)
def test_they_run(page):
    if page.stem == "report":
        for name, train in stand_ins.RUNS.items():
            train(name)
    for words in commands_on(page):
        if "runs/lake" not in words:  # test_docs.py has the page's own environment
            run(*words)


def test_those_for_a_store(s3):
    for words in commands_on("docs/stores.md"):
        run(*(word.replace("s3://my-bucket", s3) for word in words))


def test_those_for_several_workers():
    Path("train.py").write_text(blocks("README.md", "python")[0])
    steps = {"runs/first": 160, "runs/image": 2}
    run(*commands_on("docs/workers.md")[0])
    # Two workers in place of the page's four, since each takes seconds to import torch.
    _, script, module = blocks("docs/workers.md", "sh")[0].replace("per-node 4", "per-node 2").splitlines()
    bash(f"{script}\n{module} --until '2 steps'")
    assert {run: logged(run)[-1]["clock"]["steps"] for run in steps} == steps


@pytest.mark.skipif(not shutil.which("latgen-faster-mapped"), reason="needs Kaldi's programs on the PATH")
def test_those_for_kaldi():
    shutil.copytree(shared("data", "fsdd", "kaldi"), "data/fsdd/kaldi")
    cli("train", "acoustic", "--data", "data/fsdd/kaldi", "--schedule", "200 steps")
    [decoding] = [block for block in blocks("docs/recipes/acoustic.md", "sh") if "compute-wer" in block]
    assert float(bash(decoding).split("%WER")[1].split()[0]) < 20

    bash("cp decode/final.mdl .; cp decode/scores.scp feats.scp")
    bash("lattice-best-path ark:decode/lattices.ark ark:/dev/null 'ark:| gzip > ali.1.gz'")
    bash("".join(blocks("docs/speech-data.md", "sh")))
    assert len(Path("pdf.scp").read_text().splitlines()) == len(Path("plain.scp").read_text().splitlines()) == 300


def test_the_settings_file():
    Path("image.toml").write_text(blocks("docs/command-line.md", "toml")[0])
    run("data", "mnist")
    cli("train", "image", "--config", "image.toml")
    assert logged("runs/image")[-1]["clock"]["epochs"] == 3


def test_no_other_program_is_left_untried():
    """The Slurm script runs in benchmarks/slurm.sh, pip and make in .ci/run and tests/wheel.sh. Dorado does not run."""
    others = {
        (page.stem, line.split()[0])
        for page in PAGES
        if page.stem not in ("walk-through", "workers", "acoustic", "speech-data")
        for line in shell_lines(page)
        if line and not line.startswith("samplewise ")
    }
    assert others == {
        ("README", "pip"),
        ("README", "make"),
        ("stores", "pip"),
        ("ppo", "export"),
        ("basecaller", "dorado"),
    }
