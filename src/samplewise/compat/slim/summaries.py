"""Slim's summaries, under Slim's tags."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from samplewise.compat.slim.learner import SlimLearner
from samplewise.engine.trainer import Trainer
from samplewise.errors import UserError, suggest
from samplewise.learners.clipping import partial_norms

OPTIMIZER_SUMMARIES = ["learning_rate", "loss", "gradients", "gradient_norm", "global_gradient_norm"]
_DEFAULT = ("loss", "learning_rate", "global_gradient_norm")


class SlimTrainer(Trainer):
    """A trainer that adds the summaries of the latest step to each of its reports."""

    def __init__(
        self,
        model: nn.Module,
        objective: Callable[..., Any],
        learner: SlimLearner,
        names: Mapping[Tensor, str],
        summaries: Iterable[str] | None,
        scope: str,
        rate_tag: str,
        **options: Any,
    ) -> None:
        self._wanted = _DEFAULT if summaries is None else [summaries] if isinstance(summaries, str) else [*summaries]
        for summary in self._wanted:
            if summary not in OPTIMIZER_SUMMARIES:
                raise UserError(f"there is no summary {summary!r}; {suggest(str(summary), OPTIMIZER_SUMMARIES)}")
        super().__init__(model, objective, learner, **options)
        self._learner, self._names, self._scope, self._rate_tag = learner, names, scope, rate_tag
        self._reports.supplements.append(self.write_summaries)

    def summaries(self) -> dict[str, float]:
        """Return the scalar summaries of the latest step, by tag. A step that made no update has none."""
        return {f"{self._scope}/{tag}": value for tag, value in self._scalars().items()}

    def write_summaries(self) -> None:
        """Log the summaries of the latest step, histograms included."""
        if self.folder is None or not self._has_updated():
            return
        if scalars := self._scalars():
            self.log.scalars(scalars, split=self._scope)
        if "gradients" in self._wanted:
            for tag, gradient in self._gradients().items():
                self.log.histogram(f"{self._scope}/gradients/{tag}", gradient)

    def _has_updated(self) -> bool:
        return bool(self._reports.latest() and self._gradients()) and not self._state.health.skips

    def _scalars(self) -> dict[str, float]:
        if not self._has_updated():
            return {}
        noted, wanted, tags = self._learner.last_update, self._wanted, {}
        if "learning_rate" in wanted:
            tags["decayed_lr"] = self._rate_tag
        if "global_gradient_norm" in wanted or "gradient_norm" in wanted:
            tags |= {name: f"global_norm/{name}" for name in ("gradient_norm", "clipped_gradient_norm")}
        scalars = {tag: float(noted[name]) for name, tag in tags.items() if name in noted}
        if "loss" in wanted:
            scalars["loss"] = self._reports.latest()["loss"]
        if "gradient_norm" in wanted:
            gradients = self._gradients()
            norms = partial_norms(list(gradients.values()))
            scalars |= {f"gradient_norm/{tag}": float(norm) for tag, norm in zip(gradients, norms, strict=True)}
        return scalars

    def _gradients(self) -> dict[str, Tensor]:
        """The learner leaves the clipped gradients in `.grad`. TensorFlow's "W:0" is "W_0" in a tag."""
        owners = [parameter for parameter in self._learner.parameters if parameter.grad is not None]
        return {f"{self._names[p]}_0": g for p, g in zip(owners, self._learner.gradients(), strict=True)}
