import json
import math
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from samplewise.cli.loading import load_recipe
from samplewise.recipes import CATALOG
from tests.recipes import tiny
from tests.support import ENVIRONMENT, ROOT, assert_same_bits, cli, logged, weights_of

RECIPE = ROOT / "examples/own_recipe.py"


def test_help_and_the_catalog_import_no_torch():
    script = (
        "import sys; from samplewise.cli.main import main; main(['--help']); main(['recipes']); main(['train', '-h'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(name in done.stdout for name in ("predict", "--workers", *CATALOG))


def test_a_command_imports_only_what_it_needs_and_leaves_the_garbage_collector_on(tmp_path):
    cli("train", RECIPE, "--run", tmp_path, "--until", "1 step")
    script = (
        "import gc, sys; from samplewise.cli.main import main; main(); print(gc.isenabled(), gc.get_freeze_count() > 0,"
        " *{'torch._dynamo', 'torch.onnx', 'sympy', 'tyro', 'tensorboardX'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", script, "eval", tmp_path]
    assert subprocess.check_output(command, text=True, env=ENVIRONMENT).splitlines()[-1] == "True True"


@pytest.mark.parametrize("name", ["image", "dpo"])
def test_a_bfloat16_run_is_used_in_float32_where_bfloat16_would_be_emulated(name, tmp_path, monkeypatch):
    (flags, inputs), run = tiny.make(name, tmp_path / "data"), tmp_path / "run"
    cli("train", name, *flags, "--precision", "bf16", "--until", "2 steps", "--run", run)
    narrow, wide = (cli("eval", run, "--precision", precision).out for precision in ("bf16", "fp32"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert cli("eval", run).out == narrow != wide
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert cli("eval", run).out == wide
    monkeypatch.setattr(load_recipe(name), "predict", lambda run, _: print(run.settings.precision))
    assert cli("predict", run, *inputs).out == "fp32\n"


@pytest.mark.parametrize("name", CATALOG)
def test_help_is_one_block_in_plain_words(name):
    said = cli("train", name, "--help").out
    assert said.count("usage:") == 1 and "--checkpoint-every" in said and "--workers" in said
    assert "None" not in said
    assert "".join(load_recipe(name).Settings.__doc__.split()) in "".join(said.split())


@pytest.mark.parametrize(
    ("flag", "ours"),
    [("--learning_rate", "--lr"), ("--gradient-accumulation-steps", "--micro-batch"), ("--max-epochs", "--schedule")],
)
def test_another_trainers_flag_is_answered_with_ours(flag, ours):
    assert ours in cli("train", "image", flag, 4, status=2).err.partition(";")[2].split()


def test_help_gives_the_defaults_that_the_same_line_would_use(tmp_path):
    def default_of(flag, *line):
        return re.search(rf" {flag} [^-]*?\(default: (.*?)\)", " ".join(cli(*line, "--help").out.split()))[1]

    assert default_of("--layers", "train", "acoustic") == "2"
    assert default_of("--layers", "train", "acoustic", "--preset", "cntk") == "3"
    cli("train", RECIPE, "--run", tmp_path, "--until", "1 step", "--batch", 7)
    assert default_of("--batch", "eval", tmp_path) == "7"
    assert "--width" not in cli("eval", tmp_path, "--help").out
    said = cli("predict", tmp_path, "--help").out
    assert "What to predict on." in said and "Options(" not in said and "subclass" not in said


@pytest.fixture(scope="module")
def flow_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flow")
    cli("train", "flow", "--run", folder, "--until", "1 step")
    return folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("facts.json", text) for text in ("{}", "[]", "", "[" * 100_000, '{"a": ' * 100_000)),
        *(("config.toml", text) for text in ("", "\0", "recipe = 3", "a = " + "[" * 100_000, "a." * 100_000 + "a = 1")),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_a_damaged_file_in_a_run_is_named(flow_run, tmp_path, name, text):
    run = shutil.copytree(flow_run, tmp_path / "run")
    (run / name).write_text(text)
    for command in ("eval", "predict"):
        assert name in cli(command, run, status=2).err.splitlines()[-1]


def test_facts_of_the_wrong_kind_or_of_a_run_with_no_checksum_are_named(flow_run, tmp_path):
    run = shutil.copytree(flow_run, tmp_path / "run")
    (run / "facts.json").write_text(json.dumps(dict.fromkeys(json.loads((run / "facts.json").read_text()), 3)))
    assert "facts.json has changed since training" in cli("predict", run, status=2).err
    (run / ".facts.sha256").unlink()
    (run / "facts.json").write_text("{}")
    assert "facts.json has no '" in cli("predict", run, status=2).err


@pytest.mark.parametrize("name", ["layers", "width", "batch"])
def test_an_absurd_size_in_a_run_is_named_before_a_model_is_built(flow_run, tmp_path, name):
    run = shutil.copytree(flow_run, tmp_path / "run")
    (run / "config.toml").write_text(
        re.sub(f"(?m)^{name} = .*", f"{name} = {10**12}", (run / "config.toml").read_text())
    )
    for command in (["eval", run], ["predict", run], ["export", run], ["train", "flow", "--run", run]):
        assert re.search(f"config.toml has changed.*\n  {name}: \\d+ then, {10**12} now", cli(*command, status=2).err)


def test_a_runs_config_may_be_edited_where_flags_may_differ(flow_run, tmp_path):
    run = shutil.copytree(flow_run, tmp_path / "run")
    text = re.sub("(?m)^batch = .*", "batch = 7", (run / "config.toml").read_text())
    (run / "config.toml").write_text(text.replace("1 step", "2 steps"))
    cli("train", "flow", "--run", run)
    assert logged(run)[-1]["clock"]["examples"] == logged(flow_run)[-1]["clock"]["examples"] + 7


def test_a_model_beyond_any_memory_gets_a_message(tmp_path):
    assert "out of memory" in cli("train", RECIPE, "--run", tmp_path, "--width", 10**15, status=1).err


def test_a_users_own_file_trains_evaluates_and_predicts_after_a_move(tmp_path):
    assert not cli("train", RECIPE, "--run", tmp_path / "run").out
    moved = shutil.move(tmp_path / "run", tmp_path / "déjà vu")
    assert json.loads(cli("eval", moved, "--json").out)["loss"] < 0.01
    assert float(cli("predict", moved, "1.0").out.split()[1]) == pytest.approx(math.sin(1), abs=0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_config_and_the_saved_config_repeats_the_run(tmp_path, encoding):
    (tmp_path / "mine.toml").write_bytes(
        'width = 5\r\nlr = 1\r\nMicro-Batch = 16\r\nuntil = "3 steps"'.encode(encoding)
    )
    cli("train", RECIPE, "--run", tmp_path / "a", "--config", tmp_path / "mine.toml", "--width", 7)
    assert weights_of(tmp_path / "a")["0.bias"].shape == (7,)
    cli("train", RECIPE, "--run", tmp_path / "b", "--config", tmp_path / "a/config.toml")
    assert_same_bits(weights_of(tmp_path / "b"), weights_of(tmp_path / "a"))


def test_a_resumed_run_remembers_its_settings(tmp_path):
    cli("train", RECIPE, "--run", tmp_path / "a", "--width", 7, "--until", "3 steps")
    cli("train", RECIPE, "--run", tmp_path / "a", "--until", "20 steps")
    cli("train", RECIPE, "--run", tmp_path / "b", "--width", 7, "--until", "20 steps")
    assert_same_bits(weights_of(tmp_path / "a"), weights_of(tmp_path / "b"))


def test_init_from_reports_what_did_not_match(tmp_path):
    cli("train", RECIPE, "--run", tmp_path / "a", "--until", "3 steps")
    said = cli(
        "train", RECIPE, "--run", tmp_path / "b", "--init-from", tmp_path / "a", "--width", 7, "--until", "0 steps"
    ).err
    assert "0.bias: shape [64] in the run, shape [7] here" in said
    assert_same_bits(weights_of(tmp_path / "b")["2.bias"], weights_of(tmp_path / "a")["2.bias"])


def test_init_from_warns_of_as_many_other_classes(tmp_path):
    for name, classes in (("pets", ["cat", "dog"]), ("trees", ["ash", "elm"])):
        np.savez(tmp_path / name, images=np.random.randint(256, size=(60, 8, 8), dtype=np.uint8), labels=classes * 30)
    train = ["train", "image", "--until", "1 step", "--width", 8]
    cli(*train, "--data", tmp_path / "pets.npz", "--run", tmp_path / "a")
    said = cli(*train, "--data", tmp_path / "trees.npz", "--run", tmp_path / "b", "--init-from", tmp_path / "a").err
    assert "differs in its classes (['cat', 'dog'] in the run, ['ash', 'elm'] here)" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "did you mean 'train'"),
        (["train", "imgae"], "did you mean 'image'"),
        (["train", "absent.py"], "absent.py does not exist"),
        (["train", "image", "--run", "run"], "belongs to the recipe"),
        (["train", RECIPE, "--run", "run", "--widht", "3"], "did you mean '--width'"),
        (["train", RECIPE, "--run", "run", "--width", "3"], "--width: 64 in the run, 3 here"),
        (["train", RECIPE, "--run", "run", "--until", "5"], "has no unit"),
        (["train", RECIPE, "--run", "run", "--batch", "0"], "--batch=0"),
        (["train", RECIPE, "--run", "run", "--batch", "many"], "--batch takes a whole number"),
        (["train", RECIPE, "--run", "run", "--seed", "1", "--compile", "yes"], "--compile takes one of 'off', 'on'"),
        (["train", RECIPE, "stray", "--run", "run"], "'stray' is neither a flag"),
        (["eval", "run", "--keep", "1"], "--keep does nothing in 'eval'"),
        (["train", RECIPE, "--run", "run", "--device", "abacus"], "device="),
        (["train", RECIPE, "--run", "run", "--config", "absent.toml"], "absent.toml does not exist"),
        (["train", RECIPE, "--run", "run", "--config", "unknown.toml"], "unknown.toml: there is no setting 'widht'"),
        (["train", RECIPE, "--run", "run", "--config", "type.toml"], "give a whole number"),
        (["train", RECIPE, "--run", "run", "--config", "syntax.toml"], "line 1"),
        (["train", RECIPE, "--run", "type.toml"], "is a file"),
        (["train", RECIPE, "--run", "run", "--until", "5", "epochs"], "put it in quotes"),
        (["eval", "absent"], "absent is not a folder"),
        (["eval", "."], "has no config.toml"),
        (["eval", "run", "--width", "3"], "trained with other settings"),
    ],
)
def test_a_mistake_gets_one_message_and_touches_no_run(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"unknown": "widht = 3", "type": "width = 2.5", "syntax": "until = 3 steps"}.items():
        (tmp_path / f"{name}.toml").write_text(text)
    cli("train", RECIPE, "--run", "run", "--until", "1 step")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    finished = cli(*arguments, status=2)
    assert message in finished.err
    assert not finished.out
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_run_folder_cannot_bring_its_own_code(tmp_path):
    (tmp_path / "config.toml").write_text(f'recipe = "{tmp_path / "code.py"}"')
    (tmp_path / "code.py").write_text("raise SystemExit(7)")
    assert "--recipe" in cli("eval", tmp_path, status=2).err


def test_workers_report_a_mistake_once(tmp_path):
    said = cli(
        "train",
        "image",
        "--run",
        tmp_path / "run",
        "--data",
        tmp_path / "absent",
        "--workers",
        2,
        status=2,
        launcher=True,
    ).err
    assert said.splitlines() == [
        f"samplewise: error: {tmp_path / 'absent'} does not exist; check the path",
        "for example data, run 'samplewise data mnist', which makes data/mnist",
    ]


def test_the_launcher_passes_a_signal_on_and_waits_for_the_save(tmp_path):
    command = [
        sys.executable,
        "-m",
        "samplewise",
        "train",
        RECIPE,
        "--run",
        tmp_path,
        "--workers",
        "2",
        "--until",
        "1 h",
    ]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            next(line for line in launcher.stderr if line.startswith("validation"))
            launcher.send_signal(signal.SIGINT)
            assert "Traceback" not in launcher.stderr.read()
            assert launcher.wait() == 130
        finally:
            launcher.kill()
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
