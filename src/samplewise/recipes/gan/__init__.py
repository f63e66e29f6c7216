"""A generative adversarial network: the discriminator and the generator are two phases of one trainer."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samplewise as sw
from samplewise.compat import cntk
from samplewise.formats.image.images import write_image
from samplewise.formats.image.labelled import LabelledImages
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.images import (
    EVALUATION_BATCH,
    Fetched,
    read_as_trained,
    scored_images,
    trained_images,
    training_parts,
)
from samplewise.recipes._shared.learners import RATES, build_learner
from samplewise.recipes._shared.pixel_models import gaussian_samples
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes.gan import model as networks
from samplewise.recipes.gan.distance import Slices
from samplewise.recipes.gan.model import Gan
from samplewise.recipes.gan.samples import Judge, draw, grid
from samplewise.recipes.gan.settings import GRID_SAMPLES, Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

DEFAULT_LENGTH = "5000 steps"
DEFAULT_RATES = RATES | {"adam": 5e-4, "adamw": 5e-4, "fsadagrad": 1e-4, "cntk-adam": 5e-4}
_TUTORIAL_MOMENTUM_SAMPLES = 700
PROGRESS_SAMPLES = 2000
MOST_COMPARED = 50_000


def discriminator_loss(model: Gan, pixels: Tensor) -> dict[str, Tensor]:
    both = torch.cat([model.centred(pixels), model.fakes(len(pixels), pixels.device)])
    real, fake = model.discriminator(both).chunk(2)
    return {"loss": F.softplus(-real) + F.softplus(fake), "accuracy": ((real > 0).float() + (fake < 0).float()) / 2}


def generator_loss(model: Gan, pixels: Tensor) -> Tensor:
    """-log D(G(z)), whose gradient is largest where the discriminator is surest."""
    return F.softplus(-model.discriminator(model.fakes(len(pixels), pixels.device)))


class Samples(sw.Callback):
    """Logs a grid that is always drawn from the same noise, and the scores of the samples."""

    def __init__(self, run: sw.Run[Settings], model: Gan, images: LabelledImages) -> None:
        self.every = run.settings.validate_every
        self.model = model
        rows = np.random.RandomState(0).permutation(len(images))[:PROGRESS_SAMPLES]
        self.real = Slices(model.centred(torch.from_numpy(images.pixels(rows))))
        self.judge = judge_of(run)
        self.logged_at: int | None = None

    def on_period(self, trainer: sw.Trainer) -> None:
        scores = score(self._log_grid(trainer, PROGRESS_SAMPLES), self.real, self.judge)
        trainer.log.scalars(scores, split="samples")
        listed = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
        trainer.log.print(f"samples  step {trainer.clock.steps:,}  {listed}")
        self.logged_at = trainer.clock.steps

    def on_end(self, trainer: sw.Trainer) -> None:
        if self.logged_at != trainer.clock.steps:
            self._log_grid(trainer, GRID_SAMPLES)

    def _log_grid(self, trainer: sw.Trainer, count: int) -> Tensor:
        with trainer.evaluating(), trainer.autocast():
            samples = draw(self.model, count, trainer.seed)
        trainer.log.image("samples", grid(samples[:GRID_SAMPLES]))
        return samples


def train(run: sw.Run[Settings]) -> None:
    settings = run.settings
    training = training_parts(run, None, labelled=False)["train"]
    (low, high), white = training.range, training.full_scale()
    if low == high:
        raise sw.UserError(f"{settings.data}: every pixel is {low}; check how the images were written")
    if len(training) < 2 or 1 in (settings.batch, settings.micro_batch or -(-settings.batch // run.workers.count)):
        raise sw.UserError(
            "batch norm cannot train on one image at a time; give three images or more, "
            "and --batch and --micro-batch of 2 or more for each worker"
        )
    # Cameras of 10 to 14 bits use a small part of the range of their files.
    run.remember(pixel_range=(0, white) if white and white <= 255 else (float(low), float(high)))

    model = build_model(run)
    samples = Samples(run, model, training)
    phases = [
        sw.Phase(
            "discriminator",
            discriminator_loss,
            learner_for(model.discriminator, settings),
            repeat=settings.discriminator_updates,
        ),
        sw.Phase("generator", generator_loss, learner_for(model.generator, settings)),
    ]
    trainer = run.trainer(model, phases=phases, average=settings.average)
    # The losses of a game do not rank its checkpoints, so there is no validation, and the newest weights count.
    run.fit(
        trainer,
        run.batches(Fetched(training)),
        until=DEFAULT_LENGTH if settings.schedule == AUTO else settings.schedule,
        callbacks=[samples],
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    judge = judge_of(run)
    given = read_as_trained(run, labelled=False)
    images = scored_images(run, given, None)
    model = run.load(build_model(run))
    phases = [sw.Phase("discriminator", discriminator_loss, ()), sw.Phase("generator", generator_loss, ())]
    trainer = run.evaluator(model, phases=phases)
    losses = trainer.evaluate(sw.Batches(Fetched(images), EVALUATION_BATCH))
    with trainer.evaluating(), trainer.autocast():
        samples = draw(model, run.settings.samples, run.settings.seed)
    compared = np.sort(np.random.RandomState(0).permutation(len(images))[:MOST_COMPARED])
    real = Slices(model.centred(torch.from_numpy(images.pixels(compared))), images.groups()[compared])

    def gaussian_scores(trained: sw.Run[Settings]) -> Scores | None:
        training = trained_images(run, given if trained is run else read_as_trained(trained, labelled=False), None)
        if training is None:
            return None
        drawn = model.centred(gaussian_samples(training, run.settings.samples)).clamp(-1, 1)
        return {"one Gaussian over the pixels": score(drawn, real, judge)}

    with trainer.evaluating():  # for its faster matrix products
        baseline = strongest(fitted_to_training(run, gaussian_scores), lower=["distance"])
        generated = Slices(samples)
    scores = {"distance": generated.distance(real)} | generated.interval(real)
    return scores | (judge.scores(samples) if judge else {}) | losses | baseline


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    if options.inputs:
        raise sw.UserError(f"a GAN takes no input, but got {options.inputs[0]}; to name the picture, use --out")
    if options.count < 1:
        raise sw.UserError(f"--count={options.count} draws nothing; give a whole number from 1 up")
    if not 0 <= options.seed < 2**63:
        raise sw.UserError(f"--seed={options.seed} is not a seed; give a whole number from 0 to 2**63 - 1")
    out = options.out or Path("samples.png")
    with run.autocast():
        samples = draw(run.load(build_model(run)), options.count, options.seed)
    write_image(out, grid(samples).numpy())
    print(out)


def export(run: sw.Run[Settings]) -> sw.Export:
    return sw.Export(
        run.load(build_model(run)),
        inputs={"noise": torch.randn(4, run.settings.noise)},
        outputs=["pixels"],
        dynamic={"noise": {0: "batch"}},
        instructions=(
            "- `noise` holds independent draws from the standard normal distribution.\n"
            "- `pixels` is [batch, channels, height, width], with the top row first, "
            "from {:g} for black to {:g} for white.".format(*run.facts["pixel_range"])
        ),
    )


def build_model(run: sw.Run[Settings]) -> Gan:
    settings, shape = run.settings, run.facts["shape"]
    if settings.model == "dense":
        generator = networks.dense_generator(settings.noise, settings.width, shape)
        discriminator = networks.dense_discriminator(settings.width, shape)
    elif settings.model == "shallow":
        generator = networks.shallow_generator(settings.noise, settings.width, shape)
        discriminator = networks.shallow_discriminator(settings.width, shape)
    else:
        generator = networks.convolutional_generator(settings.noise, settings.width, settings.channels, shape)
        discriminator = networks.convolutional_discriminator(settings.width, settings.channels, shape)
    return Gan(generator, discriminator, settings.noise, *run.facts["pixel_range"])


def learner_for(network: nn.Module, settings: Settings) -> sw.Learner:
    rate = DEFAULT_RATES[settings.optimizer] if settings.lr is None else settings.lr
    # Momentum is short, since each network chases a target that the other moves.
    momentum = (
        cntk.momentum_as_time_constant_schedule(_TUTORIAL_MOMENTUM_SAMPLES)
        if settings.preset
        else cntk.momentum_schedule(0.5)
    )
    return build_learner(
        settings.optimizer,
        network.parameters(),
        peak=rate,
        lr=None if settings.schedule == AUTO else sw.linear(rate, over=settings.schedule),
        adam={"betas": (0.5, 0.999)},
        cntk_options={"momentum": momentum},
    )


def judge_of(run: sw.Run[Settings]) -> Judge | None:
    return None if run.settings.classifier is None else Judge(run.settings.classifier, run)


def score(samples: Tensor, real: Slices, judge: Judge | None) -> dict[str, float]:
    """Return the scores without their intervals."""
    scores = {"distance": Slices(samples).distance(real)} | (judge.scores(samples) if judge else {})
    return {name: value for name, value in scores.items() if not name.endswith(("_low", "_high"))}
