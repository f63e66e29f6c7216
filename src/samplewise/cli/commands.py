"""`train`, `eval`, `predict` and `export`: each gathers the settings, and calls the recipe."""

import dataclasses
import json
import os
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from samplewise.cli import config, trust
from samplewise.cli.help import print_help
from samplewise.cli.loading import call, load_recipe
from samplewise.cli.tracking import tracked_trainer
from samplewise.errors import UserError, warn
from samplewise.formats import outputs
from samplewise.formats.paths import FILE_SUFFIXES
from samplewise.formats.summary import note
from samplewise.parallel.process import choose_device, current_workers, setup
from samplewise.recipe import facts
from samplewise.recipe.export import Export, ExportFolder
from samplewise.recipe.run import DryRunOver, Run, with_chosen_precision
from samplewise.recipe.settings import PredictOptions, Settings, StandardPredictOptions, StandardSettings
from samplewise.runs.files import LOCK
from samplewise.runs.folder import RunFolder
from samplewise.runs.logs import as_json
from samplewise.runs.remote.download import local_copy
from samplewise.runs.weights import listing

_CONFIG, _CONFIG_AS_TRAINED = "config.toml", ".config.toml"
_CURES_FOR_DIVERGENCE = ("--lr", "--warmup", "--max-grad-norm")
_FOR_TRAINING = ("until", "validate_every", "checkpoint_every", "init_from")
# Any other ending, as in model.v2 or export.final, is part of a folder's name.
_OTHER_FORMATS = FILE_SUFFIXES | {
    *(".pt", ".pth", ".pt2", ".pte", ".ckpt", ".safetensors", ".bin", ".pkl", ".gguf", ".torchscript"),
    *(".pb", ".keras", ".tflite", ".ort", ".engine", ".mlmodel", ".mlpackage", ".xml"),
}


def train(
    target: str,
    folder: Path | None,
    config_file: Path | None,
    flags: list[str],
    *,
    is_dry: bool = False,
    tracker: str | None = None,
) -> int:
    recipe = load_recipe(target)
    name = str(Path(target).resolve()) if target.endswith(".py") else target
    folder = folder or Path("runs", Path(target).stem)
    given = values_in(config_file, name, recipe)
    named = [*given, *config.names_in(flags)]

    def settings_over(saved: dict[str, Any]) -> Any:
        return config.parse_flags(recipe.Settings, saved | given, flags, f"samplewise train {target}")

    def open_folder() -> tuple[dict[str, Any], bool, bool]:
        saved, resumes = _saved_values(folder, name, recipe), any(folder.glob("checkpoints/step-*"))
        saved = trust.screened(saved, recipe.Settings, "train", named, folder / _CONFIG)
        return saved, resumes, resumes and RunFolder(folder).summary().get("status") == "diverged"

    # The device decides how the workers join, and only the leader is sure to see the run folder.
    device = setup(device=choose_device(settings_over(open_folder()[0]).device))
    saved, resumes, has_diverged = current_workers().from_leader(open_folder)
    settings = settings_over(saved if resumes else saved | _inherited(settings_over(saved)))
    if resumes and settings.precision == "auto":
        settings = dataclasses.replace(settings, precision=recipe.Settings(**saved).precision)
    settings = with_chosen_precision(settings, device)
    trust.vouch("recipe", name)
    trust.vouch_for(settings, named)
    if resumes:
        cures = _CURES_FOR_DIVERGENCE if has_diverged else ()
        _check_unchanged(recipe.Settings(**saved), settings, folder, "or choose another folder with --run", cures)
        _check_origin(saved.get("init_from"), settings.init_from, folder)
    run = Run(
        settings,
        folder,
        resumes=resumes,
        documents=dict.fromkeys((_CONFIG_AS_TRAINED, _CONFIG), config.to_toml(name, settings)),
        recipe=recipe,
        build_trainer=tracked_trainer(tracker, name, settings),
        is_dry=is_dry,
        given=named,
    )
    with suppress(DryRunOver):
        call(recipe, "train", "a function train(run)", run)
    if is_dry:
        note("the data can be used; nothing was trained, and no run was written")
    return 0


def _inherited(settings: Settings) -> dict[str, Any]:
    if not settings.inherited or settings.init_from is None:
        return {}
    if not (path := local_copy(settings.init_from) / _CONFIG).is_file():
        return {}
    return config.values_from(config.read_toml(path), type(settings), path, only=settings.inherited)


def evaluate(folder: Path, recipe_file: str | None, as_one_object: bool, flags: list[str]) -> int:
    recipe, saved = _open_run(folder, recipe_file, "eval", flags)
    run = _trained_run("eval", folder, recipe, saved, flags)
    asked = run.settings
    with _guarding(run):
        for name in run.given.intersection(run.settings.outputs):
            # Only the leader writes, so to another worker its file would be a stranger's.
            run.workers.from_leader(partial(outputs.claim, getattr(run.settings, name)))
        returned = call(recipe, "evaluate", "a function evaluate(run) that returns metrics", run)
    for name in run.unused_flags():
        warn(f"--{name.replace('_', '-')} had no effect, since this recipe scores in its own way")
    # An interval follows its score.
    names = (name + end for name in returned for end in ("", "_low", "_high"))
    metrics = {name: float(returned[name]) for name in names if name in returned}
    if run.workers.is_leader:
        # A recipe that had to score another split says so in its settings, and that must go wherever the scores go.
        is_other = isinstance(asked, StandardSettings) and run.settings.split != asked.split
        split = {"split": run.settings.split} if is_other else {}
        lines = split | {name: f"{value:.6g}" for name, value in metrics.items()}
        width = max(map(len, lines), default=0)
        table = "\n".join(f"{name:{width}}  {value}" for name, value in lines.items())
        print(json.dumps(split | as_json(metrics)) if as_one_object else table)
    return 0


def predict(folder: Path, recipe_file: str | None, device: str | None, flags: list[str]) -> int:
    recipe, saved = _open_run(folder, recipe_file, "predict", flags)
    kind = _predict_options(recipe)
    options: Any = config.parse_flags(kind, {}, flags, f"samplewise predict {folder}")
    saved["device"] = device
    if isinstance(options, StandardPredictOptions) and issubclass(recipe.Settings, StandardSettings):
        # Having skipped bad items in training is no consent to skip any of these inputs.
        saved |= {"skip_bad": options.skip_bad, "encoding": options.encoding}
        if "raise_limits" in config.names_in(flags):
            saved["raise_limits"] = options.raise_limits
    run = Run(_portable(recipe.Settings(**saved)), folder, recipe=recipe)
    with _guarding(run, *map(Path, options.inputs), *config.paths_in(options, but=["out"])):
        if options.out is not None:  # the writers of a folder claim each of its files
            outputs.claim(options.out)
        return call(recipe, "predict", "a function predict(run, options)", run, options) or 0


def export(folder: Path, recipe_file: str | None, out: Path | None, flags: list[str]) -> int:
    from samplewise.cli.export import write_export  # torch.onnx would slow the start of the other commands
    from samplewise.cli.export.folders import write_folder

    if out and not out.exists() and out.suffix.lower() in _OTHER_FORMATS:
        note(f"{out} will be a folder, since an export cannot be a {out.suffix} file; for one file, name it .onnx")
    recipe, saved = _open_run(folder, recipe_file, "export", flags)
    run = _trained_run("export", folder, recipe, saved | {"device": "cpu"}, flags)
    returned = call(recipe, "export", "a function export(run) that returns an sw.Export", run)
    if not isinstance(returned, Export | ExportFolder):
        raise UserError(f"{recipe.__file__}: export(run) returned a {type(returned).__name__}; return an sw.Export")
    out = out or folder / "export"
    with _guarding(run):
        print(*write_export(returned, out) if isinstance(returned, Export) else write_folder(returned, out), sep="\n")
    return 0


def explain(parser: ArgumentParser, command: str, target: str, options: Namespace, flags: list[str]) -> int:
    """Print a command's help with the recipe's flags. Their defaults are what the same line would use."""
    if command in ("train", "check"):
        recipe = load_recipe(target)
        values = values_in(options.config, target, recipe)
    else:
        recipe, values = _open_run(Path(target), options.recipe, "help", flags)
    kind = recipe.Settings
    if command == "predict":
        kind, values = _predict_options(recipe), {}
    try:
        defaults = config.parse_flags(kind, values, flags, parser.prog)
    except UserError:  # help is for those whose line is not right yet
        defaults = config.unchecked(kind, values)
    names = [field.name for field in dataclasses.fields(kind)]
    if command in ("eval", "export"):
        idle = (*_FOR_TRAINING, *_refused(command, kind))
        names = [name for name in config.changeable(kind) if name not in idle]
    print_help(parser, defaults, names)
    return 0


def values_in(config_file: Path | None, name: str, recipe: ModuleType) -> dict[str, Any]:
    if config_file is None:
        return {}
    table = config.read_toml(config_file)
    _check_recipe(table.get("recipe", name), name, config_file)
    return config.values_from(table, recipe.Settings, config_file)


def _guarding(run: Run[Any], *inputs: Path) -> AbstractContextManager[None]:
    return outputs.guarding(run.folder, [*inputs, *config.paths_in(run.settings, but=run.settings.outputs)])


def _predict_options(recipe: ModuleType) -> type:
    import tyro

    base = getattr(recipe, "PredictOptions", PredictOptions)
    inputs: Any = ("inputs", tyro.conf.Positional[list[str]], dataclasses.field(default_factory=list))
    return dataclasses.make_dataclass("Options", [inputs], bases=(base,), frozen=True)


def _refused(command: str, kind: type[Settings]) -> list[str]:
    """List the common settings that would do nothing in `eval` or `export`."""
    names = ("keep",) if command == "eval" else ("keep", "split")
    return [name for name in names if name != "split" or issubclass(kind, StandardSettings)]


def _trained_run(command: str, folder: Path, recipe: ModuleType, saved: dict[str, Any], flags: list[str]) -> Run[Any]:
    given = config.names_in(flags)
    for name in _refused(command, recipe.Settings):
        if name in given:
            raise UserError(f"--{name} does nothing in '{command}'; leave it out")
    settings = config.parse_flags(recipe.Settings, saved, flags, f"samplewise {command} {folder}")
    _check_unchanged(recipe.Settings(**saved), settings, folder, "since the model was trained with them")
    trust.vouch_for(settings, given)
    if command == "eval" and "precision" not in given:
        settings = _portable(settings)
    return Run(settings, folder, recipe=recipe, given=given)


def _portable(settings: Settings) -> Settings:
    """A model that was trained in bfloat16 is used in float32 on a device that would only emulate it."""
    return dataclasses.replace(settings, precision="auto") if settings.precision == "bf16" else settings


def _saved_values(folder: Path, name: str, recipe: ModuleType) -> dict[str, Any]:
    path = folder / _CONFIG
    if not (folder / LOCK).exists() and not any(folder.glob("checkpoints/step-*")):  # no run has been here
        for taken in filter(os.path.lexists, (folder / each for each in (facts.NAME, *outputs.RUN_OUTPUTS))):
            raise UserError(
                f"{taken} was not written by a run, and would be replaced; choose another folder with --run"
            )
    if not path.is_file():
        if any(folder.glob("checkpoints/step-*")):
            raise UserError(
                f"{folder} holds checkpoints but no {_CONFIG}; restore it, or choose another folder with --run"
            )
        return {}
    table = config.read_toml(path)
    if "recipe" not in table:
        raise UserError(f"{path} was not written by a run, and would be replaced; choose another folder with --run")
    _check_recipe(table["recipe"], name, path)
    return _values_of_run(table, recipe.Settings, folder)


def _open_run(
    folder: Path, recipe_file: str | None, command: str, flags: list[str]
) -> tuple[ModuleType, dict[str, Any]]:
    path = folder / _CONFIG
    if not path.is_file():
        problem = f"has no {_CONFIG}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}; give the folder that 'samplewise train' wrote")
    table = config.read_toml(path)
    name = recipe_file or table.get("recipe")
    if not isinstance(name, str):
        raise UserError(f"{path} names no recipe; give the folder that 'samplewise train' wrote")
    if recipe_file is None and name.endswith(".py"):
        file = Path(name)
        # A run that is copied or unpacked here could have replaced a file that was trusted before.
        if not file.is_absolute() or file.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{path} asks to run the code in {name}; if you trust that file, pass it with --recipe")
        if file.exists():
            trust.check("recipe", name, path)
    recipe = load_recipe(name)
    trust.vouch("recipe", name)
    values = _values_of_run(table, recipe.Settings, folder)
    return recipe, trust.screened(values, recipe.Settings, command, config.names_in(flags), path)


def _values_of_run(table: dict[str, Any], kind: type[Settings], folder: Path) -> dict[str, Any]:
    """A recipe builds its model before the weights can show that a size is wrong, which may take all the memory."""
    path, copy = folder / _CONFIG, folder / _CONFIG_AS_TRAINED
    values, trained = config.values_from(table, kind, path), {}
    if any(folder.glob("checkpoints/step-*")) and copy.is_file():
        with suppress(UserError):  # no run is lost for the sake of this check
            trained = config.values_from(config.read_toml(copy), kind, copy)
    if changed := config.damaged_sizes(kind, trained, values):
        raise UserError(
            f"{path} has changed since training wrote it:{listing(changed)}\n"
            f"put the sizes back, or, if you meant them, delete {copy}"
        )
    return values | {"device": None}


def _check_recipe(found: object, wanted: str, path: Path) -> None:
    if Path(str(found)).name != Path(wanted).name:  # a user's file may have moved
        raise UserError(f"{path} belongs to the recipe {found!r}, not {wanted!r}; choose another file or run folder")


def _check_unchanged(saved: Settings, given: Settings, folder: Path, remedy: str, free: tuple[str, ...] = ()) -> None:
    if changed := {flag: how for flag, how in config.fixed_differences(saved, given).items() if flag not in free}:
        raise UserError(
            f"{folder} was trained with other settings:{listing(changed)}\nkeep them as they were, {remedy}"
        )


def _check_origin(saved: Path | None, given: Path | None, folder: Path) -> None:
    """Weights that have moved are known by their digest, which `Run` compares. Without one, only the path can tell."""
    if given is None or (saved is not None and Path(config.stored_path(given)) == Path(config.stored_path(saved))):
        return
    if not given.exists() or "initial_weights" not in current_workers().from_leader(lambda: facts.read(folder)):
        raise UserError(
            f"{folder} did not start from {given}; leave out --init-from, or choose another folder with --run"
        )
