"""Each extra holds what its recipes import, and a missing one is named."""

import ast
import functools
import importlib.metadata
import sys
import tomllib
from importlib.machinery import PathFinder

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from samplewise.cli.main import main
from samplewise.recipes import CATALOG
from tests.processes import in_a_process
from tests.recipes import tiny
from tests.support import ROOT, cli

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
RECIPES = {
    "image": ["image", "gan", "flow"],
    "control": ["ppo"],
    "speech": ["acoustic", "speech-speaker", "transcribe"],
    "nanopore": ["basecaller"],
    "text": ["word-lm", "char-lm", "autoencoder", "transformer", "lyrics"],
    "huggingface": ["llm", "dpo", "grpo"],
    "video": ["forecast", "video", "group-activity"],
}
EXTRA_OF = {recipe: extra for extra, recipes in RECIPES.items() for recipe in recipes}
# An export holds a copy of these files, so they cannot call `require`. Their recipes do.
EXTRA_OF_COPIED = {ROOT / "src/samplewise/recipes/lyrics/features.py": "text"}


@functools.cache
def packages_by_module():
    found = importlib.metadata.packages_distributions()
    return {module: set(map(canonicalize_name, packages)) for module, packages in found.items()}


def named_in(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def installed_by(requirements):
    """Return the packages that pip would install."""
    packages, waiting = set(), list(requirements)
    while waiting:
        requirement = Requirement(waiting.pop())
        name = canonicalize_name(requirement.name)
        if name not in packages and (requirement.marker is None or requirement.marker.evaluate({"extra": ""})):
            packages.add(name)
            waiting += importlib.metadata.requires(name) or []
    return packages


def imports_in(path):
    """Yield each module that a file imports, with the extra that it names for it, if any."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(names):
                yield from ((alias.name, None) for alias in names)
            case ast.ImportFrom(module, level=0):
                yield module, None
            case ast.Call(
                ast.Name("require"),
                [ast.Constant(module) | ast.JoinedStr([ast.Constant(module), *_])],
                [ast.keyword("extra", ast.Constant(extra))],
            ):
                yield module, extra


def test_every_import_is_a_dependency_or_names_an_extra_that_holds_it():
    for path in (ROOT / "src").rglob("*.py"):
        for module, extra in imports_in(path):
            top = module.partition(".")[0]
            if top not in ("samplewise", *sys.stdlib_module_names):
                listed = EXTRAS[extra] if extra else PROJECT["dependencies"] + EXTRAS.get(EXTRA_OF_COPIED.get(path), [])
                assert packages_by_module()[top] & named_in(listed), f"{path} imports {module}"


def test_all_holds_every_recipes_packages_but_pod5():
    extras, *others = EXTRAS["all"]
    assert Requirement(extras).extras == {*RECIPES, "tables", "export"} - {"nanopore"}
    assert {*EXTRAS["nanopore"]} - {*others, *EXTRAS["image"]} == {"pod5"}


def test_no_extra_brings_a_library_that_is_tied_to_one_build_of_torch():
    everything = [requirement for name in EXTRAS.keys() - {"all", "bench"} for requirement in EXTRAS[name]]
    assert not installed_by(everything) & {"torchvision", "torchaudio"}


def first_failure(commands, hidden):
    for name in list(sys.modules):
        if name.partition(".")[0] in hidden:
            del sys.modules[name]

    # None in sys.modules would be simpler, but scikit-learn takes whatever stands there for the module.
    class Hiding(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in hidden else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
    return next(filter(None, (main([str(word) for word in command]) for command in commands)), 0)


def with_only(extras, commands):
    """Run commands in a process that can import only what samplewise and `extras` install."""
    present = installed_by([*PROJECT["dependencies"], *(each for extra in extras for each in EXTRAS[extra])])
    hidden = {module for module, packages in packages_by_module().items() if not packages & {*present, "samplewise"}}
    return in_a_process(first_failure, commands, hidden - {"samplewise", *sys.stdlib_module_names})


@pytest.mark.parametrize("name", CATALOG)
def test_a_recipe_runs_on_its_extra_alone_and_names_it_if_it_is_missing(name, tmp_path):
    (flags, inputs), run = tiny.make(name, tmp_path / "data"), tmp_path / "run"
    commands = [["train", name, *flags, "--run", run, "--until", "1 step"], ["eval", run], ["predict", run, *inputs]]
    bare = with_only([], commands)
    if bare.status:
        assert bare.status == 2 and f"install the {EXTRA_OF[name]!r} extra" in bare.err, bare.err
        finished = with_only([EXTRA_OF[name]], commands)
        assert finished.status == 0, finished.err


def test_export_runs_on_its_extra_alone_and_names_its_packages(tmp_path):
    flags, _ = tiny.make("flow", tmp_path / "data")
    cli("train", "flow", *flags, "--run", tmp_path / "run", "--until", "1 step")
    commands = [["export", tmp_path / "run"]]
    bare, finished = with_only([], commands), with_only(["export"], commands)
    assert bare.status == 2 and "install the 'export' extra: pip install onnx" in bare.err, bare.err
    assert finished.status == 0, finished.err
