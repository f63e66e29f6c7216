"""Finding a recipe, one of ours by name or a user's file, and calling it."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from samplewise.errors import RunError, UserError, suggest, warn
from samplewise.formats import policy
from samplewise.formats.summary import say_encodings
from samplewise.recipe import facts
from samplewise.recipe.run import Run
from samplewise.recipe.settings import Settings, StandardSettings
from samplewise.recipes import CATALOG

# On the CPU, PyTorch has no type of error for these.
_TOO_LARGE = re.compile("can't allocate memory|Storage size calculation overflowed")


def load_recipe(name: str) -> ModuleType:
    if name.endswith(".py"):
        recipe = _load_file(Path(name))
    elif name in CATALOG:
        recipe = importlib.import_module(f"samplewise.recipes.{name.replace('-', '_')}")
    else:
        raise UserError(f"there is no recipe {name!r}; {suggest(name, CATALOG)}")
    settings = part_of(recipe, "Settings", "a dataclass that extends sw.Settings")
    if not (isinstance(settings, type) and issubclass(settings, Settings) and "__dataclass_fields__" in vars(settings)):
        raise UserError(f"{recipe.__file__}: Settings must extend sw.Settings, under @dataclass(frozen=True)")
    return recipe


def part_of(recipe: ModuleType, name: str, form: str) -> Any:
    if not hasattr(recipe, name):
        raise UserError(f"{recipe.__file__} has no {name!r}; define it as {form}")
    return getattr(recipe, name)


def call(recipe: ModuleType, name: str, form: str, run: Run[Any], *arguments: Any) -> Any:
    """Call one of a recipe's functions, with the readers under the run's flags."""
    function, settings = part_of(recipe, name, form), run.settings
    reading = policy.reading()
    if isinstance(settings, StandardSettings):
        flags = {name: getattr(settings, name) for name in ("skip_bad", "raise_limits", "encoding")}
        reading = policy.reading(**flags, columns=_columns(settings, *arguments))
    # Only the recipe knows which facts make sense, so its failure is blamed on them if they were altered.
    altered = facts.alteration(run.folder) if isinstance(run.facts, facts.Facts) else None
    if altered:
        warn(altered)
    try:
        with reading:
            try:
                return function(run, *arguments)
            finally:
                say_encodings()
    except UserError as error:
        data = settings.data
        if "--data" in str(error) if data is None else f"{data} does not exist" in str(error):
            from samplewise.cli.data import how_to_get

            raise UserError(f"{error}{how_to_get(recipe.__name__, data)}") from error
        raise
    except Exception as error:
        if altered:
            raise UserError(f"the recipe failed ({type(error).__name__}: {error!s:.200}). {altered}") from error
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _TOO_LARGE.search(str(error))):
            raise RunError(
                f"out of memory ({str(error).partition('Allocator: ')[2] or error!s:.200}); lower --micro-batch, "
                f"or check the sizes among the flags and in {run.folder / 'config.toml'}"
            ) from error
        raise


def _columns(*holders: Any) -> dict[str, str]:
    """Return the headers that `--ROLE-column` and `--group-by` name. Those of `predict` come before the run's."""
    return {
        "group" if name == "group_by" else name.removesuffix("_column"): value
        for holder in holders
        for name, value in vars(holder).items()
        if value and (name == "group_by" or name.endswith("_column"))
    }


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(
            f"the recipe file {path} does not exist; check the path. "
            "If it has moved since training, give eval, predict or export the new path with --recipe"
        )
    spec = importlib.util.spec_from_file_location(f"samplewise_recipe_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` does, so that it finds its neighbours
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}; correct the file") from error
    return module
