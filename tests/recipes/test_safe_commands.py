"""No command runs, replaces or gives away what the user did not ask it to, in any recipe."""

import os
import shutil
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from samplewise.recipes import CATALOG
from tests.recipes import tiny
from tests.recipes.numbered import LANGUAGE
from tests.support import ENVIRONMENT, ROOT, cli

CLIENT = "unannounced-client"
MINE = b"my only copy"
OUTPUTS = {
    "gan": "grid.png",
    "forecast": "out/losses.csv",
    "acoustic": "scores.ark",
    "basecaller": "calls.fastq",
    "group-activity": "out/people.csv",
    "speech-speaker": "out/embeddings.ark",
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=CATALOG)
def trained(request, tmp_path_factory):
    """A recipe's name, its run, its flags, and its inputs to predict on."""
    folder = tmp_path_factory.mktemp("work") / CLIENT
    flags, inputs = tiny.make(request.param, folder / "data")
    cli("train", request.param, *flags, "--run", folder / "run", "--until", "1 step")
    return request.param, folder / "run", flags, inputs[: inputs.index("--out")] if "--out" in inputs else inputs


def mine(path):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(MINE)
    return path


def test_predict_replaces_only_what_it_wrote(trained):
    name, run, _, inputs = trained
    file = mine(OUTPUTS.get(name, "out.txt"))
    command = ["predict", run, *inputs, "--out", file.parts[0]]
    assert f"{file} was not written by samplewise" in cli(*command, status=2).err and file.read_bytes() == MINE
    file.unlink()
    cli(*command)
    cli(*command)
    file.write_bytes(edited := file.read_bytes() + b"checked by me")
    assert "edited since" in cli(*command, status=2).err and file.read_bytes() == edited


def test_train_takes_no_folder_with_files_that_it_would_replace(trained):
    name, _, flags, _ = trained
    for number, taken in enumerate(["facts.json", "config.toml", "pictures/confusion.png"]):
        file = mine(f"{number}/{taken}")
        cli("train", name, *flags, "--run", number, "--until", "1 step", status=2)
        assert file.read_bytes() == MINE


def test_what_is_passed_on_names_no_folder_and_follows_the_umask(trained):
    umask = os.umask(0o027)
    try:
        cli("export", trained[1], "--out", "public")
        cli("report", trained[1], "--out", "public/report.html")
    finally:
        os.umask(umask)
    if trained[0] in LANGUAGE:
        assert "pipeline(" in Path("public/README.md").read_text()
    else:
        assert "`" in Path("public/usage.md").read_text().rpartition("```\n\n")[2]
    for file in filter(Path.is_file, Path("public").rglob("*")):
        assert not [name for name in (CLIENT, str(ROOT), sys.prefix) if name.encode() in file.read_bytes()], file
        assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_received_run_changes_nothing_outside_itself(trained, tmp_path, monkeypatch):
    name, run = trained[0], shutil.copytree(trained[1], tmp_path / "received")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    notes, config = mine("notes.png"), run / "config.toml"
    if name in ("image", "video", "group-activity"):
        config.write_text(config.read_text().replace("/data/cache", "/elsewhere") + 'confusion = "notes.png"\n')
        cli("eval", run)
        assert not (trained[1].parent / "elsewhere").exists()
    if name == "llm":
        config.write_text(config.read_text().replace("/data/cache", "/elsewhere"))
        cli("eval", run)
        assert not (trained[1].parent / "elsewhere").exists()
    trusted = ["--reward", trained[2][trained[2].index("--reward") + 1]] if name == "grpo" else []
    if trusted:
        assert "--reward" in cli("eval", run, status=2).err
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(notes.resolve())
    assert "is a link" in cli("train", name, *trusted, "--run", run, "--until", "2 steps", status=2).err
    assert notes.read_bytes() == MINE


def test_export_replaces_only_what_it_wrote(tmp_path):
    cli("train", "flow", "--run", "run", "--until", "1 step")
    (tmp_path / "run/export").symlink_to(mine("deployed/model.onnx").parent.resolve())
    for out in (["--out", "deployed"], []):
        assert "would be replaced" in cli("export", "run", *out, status=2).err
    assert [file.read_bytes() for file in Path("deployed").iterdir()] == [MINE]
    cli("export", "run", "--out", "flow.onnx")
    cli("train", "flow", "--run", "run", "--until", "2 steps")
    cli("export", "run", "--out", "flow.onnx")


def test_a_recipe_file_runs_only_for_a_user_who_has_named_it(tmp_path, monkeypatch):
    recipe = tmp_path / "own.py"
    recipe.write_text((ROOT / "examples/own_recipe.py").read_text() + "\nopen('it_ran', 'w').close()\n")
    cli("train", recipe, "--run", "run", "--until", "1 step")
    cli("eval", "run")
    Path("it_ran").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    for command in (["eval", "run", "--help"], ["eval", "run"], ["predict", "run", 1], ["export", "run"]):
        assert f"--recipe {recipe}" in cli(*command, status=2).err and not Path("it_ran").exists()
    cli("eval", "run", "--recipe", recipe)
    cli("eval", "run")


def test_a_report_hides_a_secret(tmp_path):
    cli("train", "flow", "--run", "run", "--until", "1 step")
    with Path("run/config.toml").open("a") as config:
        config.write('hub_token = "hf_hush"\nserver = "https://me:hush@host/"\n')
    page = Path(cli("report", "run").out.strip()).read_text()
    assert "hub_token" in page and "hf_hush" not in page and ":hush" not in page


def test_decoded_videos_are_as_private_as_their_sources(tmp_path):
    flags, _ = tiny.make("video", tmp_path / "data")
    for file in tmp_path.rglob("*.mp4"):
        file.chmod(0o600)
    cli("train", "video", *flags[:2], *flags[4:], "--until", "1 step")
    cached = [tmp_path / "cache/samplewise", *tmp_path.rglob("*.frames")]
    assert len(cached) > 10 and not any(path.stat().st_mode & 0o077 for path in cached)


def test_workers_listen_only_on_loopback():
    command = [sys.executable, "-m", "samplewise", "train", "flow", "--workers", "2", "--until", "20 steps"]
    job, addresses = psutil.Popen(command, stderr=subprocess.DEVNULL, env=ENVIRONMENT), set()
    while job.poll() is None:
        with suppress(psutil.Error):
            sockets = (each for process in (job, *job.children(True)) for each in process.net_connections("tcp"))
            addresses |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        time.sleep(0.1)
    assert job.returncode == 0 and addresses == {"127.0.0.1"}
