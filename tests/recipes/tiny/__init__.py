"""For each recipe, `make(folder)` writes tiny data in its real format, and returns arguments to train and predict."""

import importlib


def make(recipe, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return importlib.import_module(f"{__name__}.{recipe.replace('-', '_')}").make(folder)
