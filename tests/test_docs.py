"""The manual's Python examples run, and its links lead somewhere.

A page's `python` blocks run in order, by themselves. A `py` block is a fragment, and needs a test of its own.
"""

import inspect
import re
import shlex
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import samplewise as sw
from samplewise.recipes import ppo as ppo_training
from tests.formats.speech_files import COLUMNS, STATES, both_forms
from tests.integrations.hub import GPT2, tokenizer_of
from tests.manual import PAGES, bash, blocks
from tests.recipes.tiny import acoustic, ppo
from tests.support import ROOT, cli

EXAMPLES = {page: blocks(page, "python") for page in PAGES}


def name_of(page):
    return str(page.relative_to(ROOT))


# The porting page's examples need a model to port; its own test supplies one.
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page] and page.stem != "porting"], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in EXAMPLES[page]:
        exec(compile(example, str(page), "exec"), names)
    if page.name == "README.md":
        assert names["trainer"].evaluate(sw.Batches((names["x"], names["labels"]), 64))["loss"] < 0.1


def test_every_fragment_has_a_test():
    assert {name_of(page): len(found) for page in PAGES if (found := blocks(page, "py"))} == {
        "docs/export.md": 1,
        "docs/recipes/post-training.md": 1,  # tests/recipes/test_post_training.py
        "docs/recipes/ppo.md": 2,
        "docs/report.md": 2,  # tests/integrations/test_trackers.py
    }


def test_the_export_pages_model_runs_in_onnxruntime(tmp_path, monkeypatch):
    names = {
        "onnxruntime": pytest.importorskip("onnxruntime"),
        "features": np.zeros((1, 7, COLUMNS), np.float32),
        "lengths": np.array([7]),
    }
    monkeypatch.chdir(tmp_path)
    cli("train", "acoustic", "--data", both_forms(tmp_path) / "kaldi", *acoustic.SMALL, "--until", "1 step")
    cli("export", "runs/acoustic")
    exec(blocks("docs/export.md", "py")[0], names)
    assert names["scores"].shape == (1, 7, len(STATES))


def test_the_ppo_pages_own_environment_trains(tmp_path, monkeypatch):
    gymnasium = pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_envs.py").write_text(blocks("docs/recipes/ppo.md", "py")[0])
    [commands] = [block for block in blocks("docs/recipes/ppo.md", "sh") if "my_envs" in block]
    _, train, evaluate = map(shlex.split, commands.splitlines())
    try:
        cli(*train[1:], *ppo.SMALL)
        assert "baseline_return" in cli(*evaluate[1:]).out
    finally:
        sys.modules.pop("my_envs", None)
        gymnasium.registry.pop("DryLake-v0", None)


def test_the_ppo_page_shows_the_real_loop():
    assert textwrap.indent(blocks("docs/recipes/ppo.md", "py")[1], " " * 8) in inspect.getsource(ppo_training.train)


def test_the_walk_through(tmp_path, monkeypatch, capsys):
    """All but the install, on the model's first layer. What follows the kill runs in this process."""
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    tokenizer_of(GPT2).save_pretrained("model")
    transformers.AutoModelForCausalLM.from_pretrained(GPT2, n_layer=1).save_pretrained("model")
    _, data, killed, *rest = (block.replace(GPT2, "./model") for block in blocks("docs/walk-through.md", "sh"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bash(data + killed, XDG_CACHE_HOME=str(tmp_path))

    *commands, (_, _, program) = map(shlex.split, "".join(rest).splitlines())
    resumed, scored, *_ = [cli(*words[1:]) for words in commands]
    assert "going on from step" in resumed.err and "baseline_perplexity" in scored.out
    exec(program, {})
    assert capsys.readouterr().out.endswith("gpt2\n")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_exist(page):
    for target, heading in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
