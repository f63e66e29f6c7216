"""`--tracker`: sending any recipe's log to MLflow or W&B."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from samplewise.cli import config
from samplewise.clock import Clock
from samplewise.engine.loop.hooks import Callback
from samplewise.engine.trainer import Trainer
from samplewise.recipe.settings import Settings


def tracked_trainer(service: str | None, recipe: str, settings: Settings) -> type[Trainer]:
    """The service is no setting of the run, so that a run folder alone never sends anything anywhere."""
    if service is None:
        return Trainer
    tracker = _tracker(service, tomllib.loads(config.to_toml(Path(recipe).name, settings)))

    class Tracked(Trainer):
        def fit(self, data: Any, *, callbacks: Sequence[Callback] = (), **options: Any) -> dict[str, float]:
            return super().fit(data, callbacks=[*callbacks, tracker], **options)

        def rounds(self, *, callbacks: Sequence[Callback] = (), **options: Any) -> Iterator[Clock]:
            return super().rounds(callbacks=[*callbacks, tracker], **options)

    return Tracked


def _tracker(service: str, values: dict[str, Any]) -> Callback:
    if service == "mlflow":
        from samplewise.integrations.mlflow import MLflow

        return MLflow(params=values)
    from samplewise.integrations.wandb import WandB

    return WandB(config=values)
