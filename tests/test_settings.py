"""What a run does with its recipe's settings and facts."""

import json
from dataclasses import dataclass
from typing import ClassVar

import pytest

import samplewise as sw
from samplewise.cli import config
from tests.support import ROOT, cli

RECIPE = ROOT / "examples/own_recipe.py"


@dataclass(frozen=True)
class Renamed(sw.StandardSettings):
    old_names: ClassVar = {"hidden": "width", "is_tied": "tied"}

    width: int = 8
    tied: bool = True


def test_only_a_runs_own_file_may_use_old_names(tmp_path):
    stored = {"recipe": "mine.py", "hidden": 3, "split": "valid"}
    assert config.values_from(stored, Renamed, tmp_path) == {"width": 3, "split": "validation"}
    with pytest.raises(sw.UserError, match="now called width"):
        config.values_from({"hidden": 3}, Renamed, tmp_path)
    with pytest.raises(sw.UserError, match="now called --tied"):
        config.parse_flags(Renamed, {}, ["--no-is-tied"], "")


def test_keep_counts_checkpoints(tmp_path):
    cli("train", RECIPE, "--run", tmp_path, "--until", "5 steps", "--checkpoint-every", "1 step", "--keep", 1)
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 1


def test_eval_follows_its_flags_for_batches_and_compiling(tmp_path, monkeypatch):
    sizes = []

    def compile(function, **_):
        return lambda model, batch: sizes.append(len(batch[0])) or function(model, batch)

    cli("train", "image", "--run", tmp_path, "--until", "1 step")
    expected = json.loads(cli("eval", tmp_path, "--json").out)
    monkeypatch.setattr("torch.compile", compile)
    result = cli("eval", tmp_path, "--json", "--shard", "--compile", "on", "--batch", 4)
    assert json.loads(result.out) == pytest.approx(expected, rel=1e-5)
    assert sizes[0] == 4 and "no effect" not in result.err


def test_a_fact_of_the_wrong_type_or_a_later_version_is_refused(tmp_path):
    cli("train", "image", "--run", tmp_path, "--until", "1 step")
    facts = json.loads((path := tmp_path / "facts.json").read_text())
    for change, said in (({"classes": 3}, "'classes' should be list[str]"), ({"format_version": 99}, "upgrade")):
        path.write_text(json.dumps(facts | change))
        assert said in cli("eval", tmp_path, status=2).err


@pytest.mark.parametrize("flag", ["--split=train", "--skip-bad", "--raise-limits=2", "--schedule=1"])
def test_a_flag_that_the_recipe_would_ignore_is_refused(tmp_path, flag):
    assert "there is no setting" in cli("train", RECIPE, "--run", tmp_path, flag, status=2).err


def test_the_readers_get_the_flags_of_each_command(tmp_path):
    recipe, run = tmp_path / "mine.py", tmp_path / "run"
    text = RECIPE.read_text().replace("(sw.Settings)", "(sw.StandardSettings)")
    report = "print(policy.current().skip_bad, policy.current().raise_limits, run.settings.split)"
    text = text.replace("    width = run", f"    {report}\n    width = run")
    recipe.write_text(f"{text}\nfrom samplewise.formats import policy\nPredictOptions = sw.StandardPredictOptions\n")

    def seen(*line):
        return cli(*line).out.splitlines()[0]

    assert (
        seen("train", recipe, "--run", run, "--until", "1 step", "--skip-bad", "--raise-limits", 2) == "True 2.0 test"
    )
    assert seen("eval", run, "--split", "train", "--raise-limits", 3) == "True 3.0 train"
    assert seen("eval", run, "--no-skip-bad") == "False 2.0 test"
    assert seen("predict", run) == "False 2.0 test"
    assert seen("predict", run, "--skip-bad", "--raise-limits", 4) == "True 4.0 test"
    assert "--raise-limits" in cli("predict", run, "--raise-limits", 0, status=2).err
