"""The run that the command line hands a recipe."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from samplewise.clock import Span
from samplewise.data.batches import Batches, resized
from samplewise.digests import digest
from samplewise.engine.evaluation.scoring import call_model
from samplewise.engine.trainer import Trainer
from samplewise.engine.update.phase import Learners, Phase
from samplewise.engine.update.precision import autocast_type, chosen_precision
from samplewise.errors import UserError, warn
from samplewise.learners.learner import Learner
from samplewise.parallel.ordered import Ordered
from samplewise.parallel.process import current_workers, setup
from samplewise.recipe import facts as stored_facts
from samplewise.recipe.settings import Settings
from samplewise.runs.reading import find_weights, load_weights
from samplewise.runs.remote.download import local_copy
from samplewise.runs.remote.urls import as_url
from samplewise.runs.weights import listing

S = TypeVar("S", bound=Settings)
Model = TypeVar("Model", bound=nn.Module)
_SIZES = ("batch", "micro_batch")
_SHARDING = ("shard", "replicas", "tensor_parallel", "offload")


class _Evaluator(Trainer):
    def __init__(self, resize: Callable[[Any], Any], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._resize = resize

    def evaluate(self, data: Any, *, phase: str | None = None) -> dict[str, float]:
        return super().evaluate(self._resize(data), phase=phase)

    def predict(self, data: Any, function: Callable[[Any, Any], Any] = call_model) -> Any:
        return super().predict(self._resize(data), function)


class DryRunOver(BaseException):
    """The recipe has read its data, and would now train."""


class Run(Generic[S]):
    """A recipe's settings and folder. Nothing is written until training begins, so a mistake touches no run."""

    def __init__(
        self,
        settings: S,
        folder: Path,
        *,
        recipe: object = None,
        resumes: bool = True,
        documents: Mapping[str, str] | None = None,
        given: Iterable[str] = (),
        build_trainer: Callable[..., Trainer] = Trainer,
        is_dry: bool = False,
    ) -> None:
        if not resumes and settings.init_from is not None and as_url(settings.init_from):
            settings = dataclasses.replace(settings, init_from=local_copy(settings.init_from))
        self.folder, self.resumes = folder, resumes
        self.is_dry = is_dry
        """Under `--dry-run`, `trainer` ends the command. A recipe may show its first examples before that."""
        self.given = frozenset(given)
        """The settings that the user gave in this command. The rest are defaults, or come from the run folder."""
        self.device = setup(settings.seed, device=settings.device, deterministic=settings.deterministic)
        self.settings = with_chosen_precision(settings, self.device)
        if settings.same_bits:  # the workers divide the threads, and kernels round by their number
            torch.set_num_threads(1)
        self.workers = current_workers()
        self.facts: dict[str, Any] = self.facts_of(folder) if resumes else {}
        """What `remember` has stored."""
        self._facts_type: type | None = getattr(recipe, "Facts", None)
        if problem := stored_facts.misfit(self.facts, self._facts_type):
            raise UserError(
                f"{folder / stored_facts.NAME} has changed since training: {problem}; restore it from a backup"
            )
        self._used: set[str] = set()
        self._documents = dict(documents or {})
        self._build_trainer = build_trainer

    def remember(self, **facts: Any) -> None:
        """Keep JSON data that evaluation and prediction need, such as class names or a vocabulary.

        A resumed run whose facts differ is refused: its data have changed.
        """
        given = json.loads(json.dumps(facts))
        if problem := stored_facts.misfit(given, self._facts_type):
            raise TypeError(f"the fact {problem}")
        changed = {
            name: _difference(self.facts[name], value)
            for name, value in given.items()
            if name in self.facts and self.facts[name] != value
        }
        if changed:
            raise UserError(
                f"{self.folder} was trained on other data:{listing(changed)}\n"
                "give it the same data, or choose another folder with --run"
            )
        self.facts |= given

    def facts_of(self, folder: Path) -> dict[str, Any]:
        """Return what another run has remembered, such as the one that `--init-from` names."""
        return stored_facts.Facts(folder, self.workers.from_leader(lambda: stored_facts.read(folder)))

    def batches(self, data: Any, **options: Any) -> Batches:
        """Return `Batches` of the sizes in the settings."""
        self._used |= {*_SIZES}
        size = None if options.get("total_length") else self.settings.batch
        sizes: dict[str, Any] = {"size": size, "micro_size": self.settings.micro_batch}
        return Batches(data, **sizes | options)

    def trainer(
        self,
        model: nn.Module,
        objective: Callable[..., Any] | None = None,
        learner: Learners = (),
        *,
        is_initialised: bool = False,
        **options: Any,
    ) -> Trainer:
        """Return the `Trainer` of this run, resumed if the folder holds a checkpoint. Call `remember` first.

        A new run's model gets the weights of `--init-from`, unless it `is_initialised`.
        """
        if self.is_dry:
            raise DryRunOver
        settings = self.settings
        if settings.keep != Settings.keep or "keep" in self.given:
            options["keep"] = settings.keep  # the user's choice comes before the recipe's
        if settings.same_bits:
            learner = _ordered(learner, options.get("phases", ()))
        if settings.sharding():
            options.setdefault("shard", settings.sharding())
        self._remember_origin()
        trainer = self._build_trainer(
            model,
            objective,
            learner,
            run_dir=self.folder,
            precision=settings.precision,
            compile=self._compile(),
            **options,
        )
        assert trainer.folder is not None
        trainer.folder.documents = stored_facts.documents(self.facts) | self._documents
        if not (trainer.resumed or is_initialised):
            self.initialise(model)
        return trainer

    def initialise(self, model: nn.Module) -> None:
        """Give `model` those weights of `--init-from` that fit it, and say which do not."""
        if (origin := self.settings.init_from) is not None:
            mismatches = load_weights(model, origin, strict=False)
            outcome = "these keep their initial values or are left out:" if mismatches else "all of them match"
            if self.workers.is_leader:
                print(f"starting from the weights of {origin}; {outcome}", *mismatches, sep="\n  ", file=sys.stderr)
            self._warn_of_other_names(origin)

    def fit(self, trainer: Trainer, data: Any, *, until: str | Span, **options: Any) -> dict[str, float]:
        """Call `trainer.fit` with the periods in the settings. `until` applies if the settings have none."""
        periods: dict[str, Any] = {
            "validate_every": self.settings.validate_every,
            "checkpoint_every": self.settings.checkpoint_every,
        }
        return trainer.fit(data, until=self.settings.until or until, **periods | options)

    def load(self, model: Model) -> Model:
        """Give `model` the run's best weights, and return it on the device, in eval mode."""
        load_weights(model, self.folder)
        return model.to(self.device).eval()

    def autocast(self) -> torch.autocast:
        """Return the context in which to call a model in the run's precision, where no `evaluator` does."""
        dtype = autocast_type(self.settings.precision, self.device)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def evaluator(self, model: nn.Module, objective: Callable[..., Any] | None = None, **options: Any) -> Trainer:
        """Return a `Trainer` that evaluates and predicts with `model` as it is, and as the settings say.

        If this command has `--batch` or `--micro-batch`, they replace the sizes of the `Batches` that it is given.
        """
        settings = self.settings
        self._used |= {"compile", *_SHARDING}
        chosen: dict[str, Any] = {"precision": settings.precision, "compile": self._compile()}
        chosen["shard"] = settings.sharding()
        return _Evaluator(self._resized, model, objective, **chosen | options)

    def unused_flags(self) -> list[str]:
        """Name the flags of this command that only an `evaluator` or `batches` would have carried out."""
        return [name for name in ("compile", *_SHARDING, *_SIZES) if name in self.given - self._used]

    def _compile(self) -> Any:
        return {"off": False, "on": True}.get(self.settings.compile, self.settings.compile)

    def _resized(self, data: Any) -> Any:
        if not isinstance(data, Batches) or self.given.isdisjoint(_SIZES):
            return data
        self._used |= {*_SIZES}
        size, micro_size = (getattr(self.settings, name) if name in self.given else None for name in _SIZES)
        return resized(data, size, micro_size)

    def _remember_origin(self) -> None:
        """A resumed run never loads the weights of `--init-from`, so other ones must not pass in silence."""
        origin, resumes = self.settings.init_from, isinstance(self.facts, stored_facts.Facts)
        if origin is None or (resumes and ("init_from" not in self.given or not origin.exists())):
            return

        def weights_digest() -> str:
            try:
                weights = find_weights(origin).weights
            except UserError:  # a recipe may load other files itself, such as adapters; else loading reports it
                return digest(origin) if origin.exists() else ""
            return digest({name: each for name, each in weights.items() if torch.is_tensor(each)})

        found = self.workers.from_leader(weights_digest)
        if self.facts.setdefault("initial_weights", found) != found:
            raise UserError(
                f"{self.folder} started from other weights than {origin} holds; "
                "leave out --init-from to go on with it, or choose another folder with --run"
            )

    def _warn_of_other_names(self, origin: Path) -> None:
        """Tables for as many other classes or words have the same shape, so their weights load without a word."""
        if self.workers.is_leader and (origin / stored_facts.NAME).is_file():
            for name, theirs in stored_facts.read(origin).items():
                ours = self.facts.get(name)
                are_names = all(isinstance(each, list) and each and isinstance(each[0], str) for each in (ours, theirs))
                if ours and are_names and len(ours) == len(theirs) and ours != theirs:
                    warn(
                        f"{origin} differs in its {name} ({_difference(theirs, ours)}), so its weights mean "
                        "other things here; use the same in both runs, or expect those weights to be learned again"
                    )


def with_chosen_precision(settings: S, device: torch.device) -> S:
    chosen: Any = chosen_precision(settings.precision, device)
    return settings if chosen == settings.precision else dataclasses.replace(settings, precision=chosen)


def _ordered(learners: Learners, phases: Sequence[Phase]) -> Learners:
    """Give `Ordered` to the phases' learners and to these, which are returned."""
    wrapped: dict[int, Learner] = {}

    def ordered(given: Any) -> Learner:
        learner = given if isinstance(given, Learner) else wrapped.setdefault(id(given), Learner(given))
        if learner.sync.has_local_updates:
            raise UserError("block momentum depends on the number of workers; use either it or --same-bits")
        learner.sync = Ordered()
        return learner

    for phase in phases:
        phase.learners = [*map(ordered, phase.learners)]
    return tuple(map(ordered, learners if isinstance(learners, Sequence) else [learners]))


def _difference(saved: Any, given: Any) -> str:
    place = ""
    if isinstance(saved, list) and isinstance(given, list) and len(saved) > 8:
        if len(saved) != len(given):
            return f"{len(saved)} items in the run, {len(given)} here"
        index = next(index for index, pair in enumerate(zip(saved, given, strict=True)) if pair[0] != pair[1])
        place, saved, given = f"item {index} is ", saved[index], given[index]
    return f"{place}{saved!r:.100} in the run, {given!r:.100} here"
