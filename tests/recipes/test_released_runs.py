"""A recipe's run that a release has written keeps its settings and splits, and goes on to the release's weights."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from samplewise.recipes import CATALOG
from tests.recipes.released_jobs import CONTINUED_TO, STORED, newest_weights
from tests.support import cli

ARCHIVES = sorted(STORED.glob("*/*.tar.xz"))


def distances(weights, others):
    return torch.cat([(weights[name].double() - others[name].double()).abs().flatten() for name in others])


def test_every_recipe_of_the_last_release_has_a_stored_run():
    stored = {path.name.split(".")[0] for path in STORED.glob("version_2/*")}
    assert len(stored) == 17 and stored <= set(CATALOG)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.name[: -len('.tar.xz')]}")
def test_a_stored_run_is_scored_on_its_own_splits_and_goes_on_as_its_release_would_have(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
    expected = json.loads(Path("scores.json").read_text())
    for split, released in expected.items():
        scores = json.loads(cli("eval", "run", "--json", *["--split", split] * (split != "default")).out)
        assert {name: scores[name] for name in released} == pytest.approx(released, rel=1e-3, abs=1e-5), split

    stored, released = newest_weights("run"), load_file("continued.safetensors")
    cli("train", archive.name.split(".")[0], "--run", "run", "--until", CONTINUED_TO)
    reached = newest_weights("run")
    assert reached.keys() == released.keys()
    moved, missed = (distances(weights, released) for weights in (stored, reached))
    # Adam magnifies the rounding of a gradient that should be zero, so a few weights may end anywhere.
    assert missed[moved > 0].quantile(0.95) < 0.01 * moved[moved > 0].median()
    assert missed[moved == 0].sum() < 0.01 * moved.sum()
