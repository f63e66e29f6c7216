"""`check`: a recipe's own `train`, cut down to a few steps, under each of the conditions that the promises name."""

import dataclasses
import sys
from functools import partial
from pathlib import Path
from typing import Any

from samplewise.checking import STEPS
from samplewise.checking.feeds import LARGEST_BATCH, micro_size_for
from samplewise.checking.processes import examine
from samplewise.checking.trial import Trial, TrialTrainer
from samplewise.cli import config
from samplewise.cli.commands import values_in
from samplewise.cli.loading import call, load_recipe
from samplewise.recipe.run import Run


def check(target: str, config_file: Path | None, flags: list[str]) -> int:
    recipe = load_recipe(target)
    given = values_in(config_file, target, recipe)
    config.parse_flags(recipe.Settings, given, flags, f"samplewise check {target}")  # a mistake costs no wait
    print(f"checking {target}", file=sys.stderr)
    verdict = examine(partial(_train, target, given, flags), STEPS)
    print(verdict)
    return 0 if verdict else 1


def _train(target: str, given: dict[str, Any], flags: list[str], trial: Trial) -> None:
    recipe = load_recipe(target)
    settings = config.parse_flags(recipe.Settings, given, flags, f"samplewise check {target}")
    # A recipe with a loop of its own cuts its batches by this setting.
    batch = settings.batch or LARGEST_BATCH  # a recipe may size its batches by length instead
    micro_batch = min(settings.micro_batch if isinstance(settings.micro_batch, int) else batch, micro_size_for(batch))
    settings = dataclasses.replace(
        settings, device="cpu", until=f"{trial.steps} steps", micro_batch=micro_batch if trial.cut == "split" else None
    )
    folder = trial.scratch / "recipe"
    names = [*given, *config.names_in(flags)]
    run = Run(settings, folder, recipe=recipe, resumes=False, given=names, build_trainer=partial(TrialTrainer, trial))
    call(recipe, "train", "a function train(run)", run)
