"""One idea has one flag in every recipe."""

import dataclasses
import typing

import pytest

import samplewise as sw
from samplewise.cli import config
from samplewise.cli.help import docstrings
from samplewise.cli.loading import load_recipe
from samplewise.recipe.settings import old_names
from samplewise.recipes import CATALOG

OTHER_NAMES = {
    "model": "architecture arch cell form network trunk",
    "width": "hidden hidden_size units dim",
    "layers": "depth num_layers",
    "channels": "filters",
    "lr": "learning_rate rate",
    "max_grad_norm": "clip clip_norm max_gradient_norm",
    "schedule": "epochs steps",
    "sample_every": "show_every",
    "skip_bad": "drop_incomplete ignore_errors",
    "image_size": "frame_size",
    "validation_features": "valid_features",
    "validation_targets": "valid_targets",
    "validation_share": "valid_share holdout",
}


def class_for(command, name):
    recipe = load_recipe(name)
    return recipe.Settings if command == "train" else getattr(recipe, "PredictOptions", sw.PredictOptions)


@pytest.mark.parametrize("name", CATALOG)
def test_a_recipe_has_the_common_flags_under_the_common_names(name):
    settings, options = class_for("train", name), class_for("predict", name)
    assert issubclass(settings, sw.StandardSettings) and issubclass(options, sw.StandardPredictOptions)
    assert "schedule" in settings.__dataclass_fields__
    assert {"split", "keep", "skip_bad", "raise_limits"} <= set(config.changeable(settings))
    for kind in (settings, options):
        fields = {field.name for field in dataclasses.fields(kind)}
        assert {usual: fields & set(others.split()) for usual, others in OTHER_NAMES.items()} == {
            usual: set() for usual in OTHER_NAMES
        }
        assert set(old_names(kind).values()) <= fields and set(getattr(kind, "may_change", ())) <= fields
        assert fields - docstrings(kind).keys() <= {"inputs"}


@pytest.mark.parametrize("name", CATALOG)
def test_every_recipe_has_one_layout(name):
    recipe = load_recipe(name)
    shared = "samplewise.recipes._shared.language.commands" if name in ("llm", "dpo", "grpo") else recipe.__name__
    assert recipe.train.__module__ == recipe.evaluate.__module__ == recipe.__name__
    assert recipe.predict.__module__ == recipe.export.__module__ == shared
    assert recipe.Settings.__module__ == f"{recipe.__name__}.settings"
    assert typing.is_typeddict(recipe.Facts)


@pytest.mark.parametrize("name", CATALOG)
def test_a_removed_flags_error_names_the_new_one(name):
    kind = class_for("train", name)
    for old, new in old_names(kind).items():
        with pytest.raises(sw.UserError, match=f"now called --{new.replace('_', '-')}$"):
            config.parse_flags(kind, {}, [f"--{old.replace('_', '-')}", "1"], "")
