"""A normalizing flow: an exact density over the rows of a table."""

import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.compat import cntk
from samplewise.errors import suggest, warn
from samplewise.formats.arrays import in_blocks, mapped_rows
from samplewise.formats.summary import counted, listed, note, say_read
from samplewise.formats.tables import Decimal, Table, read_table
from samplewise.formats.tables.writing import check_table_name, write_table
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.learners import LearnerSettings, build_learner
from samplewise.recipes.flow import plot
from samplewise.recipes.flow.mixture import mixtures
from samplewise.recipes.flow.model import Flow, PortableFlow
from samplewise.recipes.flow.settings import Facts, PredictOptions, Settings

__all__ = [
    "Decimal",
    "Facts",
    "LearnerSettings",
    "PredictOptions",
    "Settings",
    "evaluate",
    "export",
    "predict",
    "train",
]

EVALUATION_BATCH = 4096
BUILT_IN_ROWS = 4000
PLOT_SAMPLES = 100_000
MIXTURE_ROWS = 10_000
GAUSSIAN_ROWS = 1_000_000
"""The training rows are shuffled, and this many fix a mean and a covariance well."""


class Jittered:
    """Rows with fresh noise. Without it, a flow puts spikes on rounded values, and on the rows of a small table."""

    def __init__(self, rows: np.ndarray, covariance_root: np.ndarray, settings: Settings) -> None:
        self.rows = np.asarray(rows)  # indexing a memmap itself is several times slower
        self.widths = settings.jitter * np.array([np.median(np.diff(np.unique(column))) for column in rows.T])
        self.blur = settings.smoothing / len(rows) ** 0.5 * covariance_root

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        columns = len(self.widths)
        noise = self.widths * (np.random.random(columns) - 0.5) + self.blur @ np.random.randn(columns)
        return torch.from_numpy(self.rows[index] + noise)


def objective(model: Flow, rows: Tensor) -> dict[str, Tensor]:
    nll = -model(rows)
    return {"loss": nll, "nll": nll}


def train(run: sw.Run[Settings]) -> None:
    settings = run.settings
    table = data_of(run, settings.columns)
    rows = rows_by_part(table, settings)
    training, validation = (taken(table, rows[part]) for part in ("train", "validation"))
    if len(training) < 2 + len(table.names):
        raise sw.UserError(
            f"{settings.data} has {len(table.values)} rows, which leaves {len(training)} to train on; "
            f"a density over {len(table.names)} columns needs {2 + len(table.names)} at the very least"
        )
    for name, column in zip(table.names, training.T, strict=True):
        if column.min() == column.max():
            raise sw.UserError(
                f"{settings.data}: {name!r} is {column[0]:g} in every training row, so it has no density; "
                "choose the other columns with --columns"
            )
    run.remember(columns=table.names, rows=len(table.values), checksum=checksum(table))
    counts = {part: counted(len(chosen), "rows") for part, chosen in rows.items() if len(chosen)}
    say_read(settings.data or f"the built-in {settings.built_in}", counts | {"columns": listed(table.names)})

    model = build_model(run)
    model.start_as_gaussian(torch.from_numpy(training[:GAUSSIAN_ROWS]))
    jittered = Jittered(training, model.root.numpy(), settings)
    learner = build_learner(
        settings.optimizer,
        model.parameters(),
        peak=settings.lr,
        lr=sw.cosine(settings.lr, over=settings.schedule, warmup="5%"),
        clip=None if settings.preset else sw.GlobalNorm(5.0),
        cntk_options={"momentum": cntk.momentum_schedule_per_sample(0.99)} if settings.preset else None,
    )
    run.fit(
        run.trainer(model, objective, learner, average=settings.average),
        run.batches(jittered),
        until=settings.schedule,
        validation=sw.Batches(validation, EVALUATION_BATCH) if len(validation) else None,
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    table = data_of(run, run.facts["columns"])
    if checksum(table) == run.facts["checksum"]:
        rows = taken(table, rows_by_part(table, run.settings)[run.settings.split])
        if not len(rows):
            raise sw.UserError(
                f"{run.folder} was trained with no {run.settings.split} split; give other rows to score with --data"
            )
    elif run.settings.split != "test":
        raise sw.UserError(f"{run.settings.data} is not the training file, and has no splits; leave out --split")
    else:
        rows = table.values
        warn(f"{run.settings.data} is not the training file, so all of its {len(rows):,} rows are scored")
    metrics = run.evaluator(run.load(build_model(run)), objective).evaluate(sw.Batches(rows, EVALUATION_BATCH))

    def mixture_scores(trained: sw.Run[Settings]) -> Scores | None:
        own = table if trained is run else data_of(trained, run.facts["columns"])
        return score_mixtures(own, run.settings, rows) if checksum(own) == run.facts["checksum"] else None

    return metrics | strongest(fitted_to_training(run, mixture_scores), lower=["nll"])


def score_mixtures(table: Table, settings: Settings, scored: np.ndarray) -> Scores:
    """The mixtures need no validation split, so they learn from it too, unless it is being scored."""
    rows, scores = rows_by_part(table, settings), {}
    known = rows["train"] if settings.split == "validation" else np.concatenate([rows["train"], rows["validation"]])
    for mixture in mixtures(torch.tensor(table.values[known[:MIXTURE_ROWS]])):
        total = sum(float(mixture.log_prob(torch.tensor(block)).sum()) for block in in_blocks(scored))
        size = len(mixture.mixture_distribution.probs)
        scores[f"{size} Gaussian{'s' * (size > 1)}"] = {"nll": -total / len(scored)}
    return scores


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    names, out = run.facts["columns"], options.out
    if options.count < 1:
        raise sw.UserError(f"--count={options.count} draws nothing; give a whole number from 1 up")
    if options.seed < 0:
        raise sw.UserError(f"--seed={options.seed} is not a seed; give a whole number from 0 up")
    is_plot = out is not None and out.suffix.lower() in plot.SUFFIXES
    check_table_name(None if is_plot else out)
    inputs = [Path(name) for name in options.inputs]
    tables = [read(path, names, options) for path in inputs]
    given = np.concatenate([np.empty((0, len(names))), *(table.values for table in tables)])
    if out is not None:
        if any(path and path.resolve() == out.resolve() for path in (*inputs, run.settings.data)):
            raise sw.UserError(f"{out} holds data, and would be replaced; give --out another name")
        out.parent.mkdir(parents=True, exist_ok=True)
    trainer = run.evaluator(run.load(build_model(run)))
    if out is not None and is_plot:
        samples = draw(trainer, PLOT_SAMPLES, len(names), options.seed)
        plot.plot_density(out, names, axes_of(options, names), partial(log_density, trainer), samples, given)
    elif options.axes:
        raise sw.UserError("--axes belongs to a plot; give --out a name such as density.png")
    elif inputs:
        write_table(out, [*names, "log_density"], np.column_stack([given, log_density(trainer, given)]))
    else:
        write_table(out, names, draw(trainer, options.count, len(names), options.seed))


def export(run: sw.Run[Settings]) -> sw.Export:
    model, names = run.load(build_model(run)), run.facts["columns"]
    return sw.Export(
        PortableFlow(model),
        inputs={"rows": model.from_noise(torch.randn(16, len(names), dtype=torch.float64))},
        outputs=["log_density"],
        dynamic={"rows": {0: "batch"}},
        documents={"columns.txt": "".join(f"{name}\n" for name in names)},
    )


def build_model(run: sw.Run[Settings]) -> Flow:
    return Flow(len(run.facts["columns"]), run.settings.layers, run.settings.width, run.settings.bins)


def data_of(run: sw.Run[Settings], columns: tuple[str, ...]) -> Table:
    if run.settings.data is not None:
        return read(run.settings.data, columns, run.settings)
    random = np.random.RandomState(0)
    side, noise = random.choice([-1.0, 1.0], (BUILT_IN_ROWS, 1)), random.randn(BUILT_IN_ROWS, 2)
    if run.settings.built_in == "blobs":
        rows = side * [4.0, 0.0] + noise
    else:
        angle = random.uniform(0, np.pi, BUILT_IN_ROWS)
        rows = side * np.column_stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25]) + 0.1 * noise
    # Rounded, so that the checksum survives another machine's last bit of a sine.
    return Table(["x", "y"], rows.round(4), [])


def read(path: Path, columns: tuple[str, ...], form: Settings | PredictOptions) -> Table:
    table = read_table(path, columns=columns, decimal=form.decimal, header_line=form.header_line)
    for line in table.notes:
        note(line)
    return table


def checksum(table: Table) -> int:
    return zlib.crc32(table.values.data)


def split(rows: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the training, validation and test rows, which depend on no seed."""
    is_test = np.zeros(len(rows), dtype=bool)
    if settings.test_every:
        is_test[settings.test_every - 1 :: settings.test_every] = True
    rest = np.random.RandomState(0).permutation(rows[~is_test])
    held_out = round(settings.validation_share * len(rest))
    return rest[held_out:], rest[:held_out], rows[is_test]


def rows_by_part(table: Table, settings: Settings) -> dict[str, np.ndarray]:
    return dict(zip(("train", "validation", "test"), split(np.arange(len(table.values)), settings), strict=True))


def taken(table: Table, rows: np.ndarray) -> np.ndarray:
    return mapped_rows(in_blocks(table.values, rows), np.float64, [len(table.names)])


def log_density(trainer: sw.Trainer, rows: np.ndarray) -> np.ndarray:
    return np.asarray(trainer.predict(sw.Batches(rows, EVALUATION_BATCH)).numpy())


def draw(trainer: sw.Trainer, count: int, columns: int, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).standard_normal((count, columns))
    return np.asarray(trainer.predict(sw.Batches(noise, EVALUATION_BATCH), Flow.from_noise).numpy())


def axes_of(options: PredictOptions, names: list[str]) -> list[int]:
    for name in options.axes:
        if name not in names:
            raise sw.UserError(f"--axes: the flow has no column {name!r}; {suggest(name, names)}")
    if len(options.axes) > min(2, len(set(options.axes))):
        raise sw.UserError(f"--axes names {list(options.axes)}; give one column, or two different ones")
    return [names.index(name) for name in options.axes or names[:2]]
