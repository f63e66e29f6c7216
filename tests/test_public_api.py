"""What is public stays public. After adding to it, run `python -m tests.test_public_api` to extend the list."""

import dataclasses
import importlib
import inspect
import re
import typing

import samplewise as sw
from samplewise import errors
from samplewise.cli.loading import load_recipe
from samplewise.compat import cntk, slim
from samplewise.data.lazy.base import Lazy
from samplewise.data.source import Source
from samplewise.integrations import huggingface
from samplewise.learners import rules
from samplewise.recipes import CATALOG
from tests.support import ROOT

PINNED = ROOT / "tests" / "public_api.txt"
# The trainer calls these on the objects that users hand it.
FOR_THE_ENGINE = {"Learner", "AllReduce", "Ordered", "BlockMomentum", "GlobalNorm", "TensorNorm", "Value"}
PLUMBING = {
    "Batches": {"largest_micro_batches", "may_have_one_more"},
    "Run": {"unused_flags"},
    "Span": {"read", "fraction", "periods"},
    **dict.fromkeys(("EarlyStopping", "Plateau"), frozenset({"on_validation"})),
    **dict.fromkeys(("Every", "Histograms"), frozenset({"on_period"})),
}
OTHER_MODULES = {
    "formats.corpus": ["count_tokens", "read_corpus"],
    "formats.vocabulary": ["Vocabulary"],
    "integrations.mlflow": ["MLflow"],
    "integrations.wandb": ["WandB"],
    "learners.rules": rules.__all__,
    "recipes.lyrics.features": ["line_features", "similarity_matrices"],
}


def arguments(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception's own constructor
        return ""
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    bare = [each for each in bare if each.name != "build_trainer"]
    bare = [each.replace(default=...) if inspect.isfunction(each.default) else each for each in bare]
    return str(inspect.Signature(bare))


def lines_of(name, value):
    is_type_alias = typing.get_origin(value) is not None
    yield name + (arguments(value) if callable(value) and not is_type_alias else "")
    if inspect.isclass(value) and name.startswith("sw.") and value.__name__ not in FOR_THE_ENGINE:
        for member, method in vars(value).items():
            if member in PLUMBING.get(value.__name__, ()):
                continue
            if not member.startswith("_") and member not in vars(Lazy if issubclass(value, Lazy) else Source):
                if inspect.isfunction(method):
                    yield f"{name}.{member}{arguments(method)}"
                elif isinstance(method, property | classmethod):
                    yield f"{name}.{member}"


def flags_of(kind, base):
    common = {field.name for field in dataclasses.fields(base)}
    return [f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(kind) if field.name not in common]


def public_lines():
    for prefix, module, names in (
        ("sw", sw, sw.__all__),
        ("errors", errors, ["require", "suggest", "warn"]),
        ("cntk", cntk, cntk.__all__),
        ("slim", slim, slim.__all__),
        ("huggingface", huggingface, huggingface.__all__),
        *((path, importlib.import_module(f"samplewise.{path}"), names) for path, names in OTHER_MODULES.items()),
    ):
        for name in names:
            yield from lines_of(f"{prefix}.{name}", getattr(module, name))
    for name in CATALOG:
        recipe = load_recipe(name)
        options = getattr(recipe, "PredictOptions", sw.PredictOptions)
        yield " ".join([f"train {name}", *flags_of(recipe.Settings, sw.StandardSettings)])
        yield " ".join([f"predict {name}", *flags_of(options, sw.StandardPredictOptions)])


def test_the_public_names_arguments_and_flags_are_the_pinned_ones():
    assert list(public_lines()) == PINNED.read_text().splitlines()


def test_the_api_page_names_everything():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in sw.__all__ if f"`sw.{name}`" not in page] == []


def test_every_module_that_the_manual_names_is_pinned():
    pinned = ("errors", "compat", "integrations.huggingface", *OTHER_MODULES)
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")):
        for path in re.findall(r"(?:`|from |import )samplewise\.([a-z_.]+)", page.read_text()):
            assert path.startswith(pinned) or path in ("integrations", "encoded"), f"{page} names {path}"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_lines()))
