import pytest

from benchmarks.recipes import JOBS
from samplewise.cli.config import parse_flags
from samplewise.cli.loading import load_recipe
from samplewise.recipes import CATALOG


@pytest.mark.parametrize("name", [name for name in CATALOG if name not in ("dpo", "grpo")])
def test_each_recipe_has_a_job_whose_flags_it_takes(name):
    kind, flags = load_recipe(name).Settings, f"{JOBS[name].model} {JOBS[name].newer}".split()
    assert isinstance(parse_flags(kind, {}, flags, name), kind)
