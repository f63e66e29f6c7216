"""A normalizing flow: an exact density over the rows of a table."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.compat import cntk
from samplewise.errors import suggest
from samplewise.formats import units
from samplewise.formats.arrays import in_blocks, mapped_rows
from samplewise.formats.summary import counted, listed, note, say_read
from samplewise.formats.tables import Table, read_table
from samplewise.formats.tables.cells import cell_in
from samplewise.formats.tables.predictions import Given, write_predictions
from samplewise.formats.tables.writing import check_table_name, write_table
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes._shared.splits import (
    Pool,
    Rows,
    check_unsplit,
    is_from_earlier_release,
    picked,
)
from samplewise.recipes.flow import plot
from samplewise.recipes.flow.mixture import Mixture, mixtures
from samplewise.recipes.flow.model import Flow, PortableFlow
from samplewise.recipes.flow.settings import Facts, PredictOptions, Settings
from samplewise.runs.migrations import splits as earlier

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

EVALUATION_BATCH = 4096
EPOCHS, FEWEST_STEPS, MOST_STEPS = 50, 1000, 20_000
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

    def get_batch(self, indices: np.ndarray, seeds: list[int]) -> Tensor:
        columns, uniform, normal = len(self.widths), [], []
        for seed in seeds:
            np.random.seed(seed)
            uniform.append(np.random.random(columns))
            normal.append(np.random.standard_normal(columns))
        # Not a matrix product, whose rounding would depend on the micro-batch.
        noise = self.widths * (np.array(uniform) - 0.5) + np.einsum("ij,rj->ri", self.blur, np.array(normal))
        return torch.tensor(self.rows[indices] + noise)


def objective(model: Flow, rows: Tensor) -> dict[str, Tensor]:
    nll = -model(rows)
    return {"loss": nll, "nll": nll}


def train(run: sw.Run[Settings]) -> None:
    settings = run.settings
    table = data_of(run, settings.columns)
    test_share = 1 / settings.test_every if settings.test_every else 0
    pool = pool_of(run, table)
    rows = shuffled(pool, pool.cut(validation=settings.validation_share * (1 - test_share), test=test_share))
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
    run.remember(columns=table.names, units=table.units)
    counts = {part: counted(len(chosen), "rows") for part, chosen in rows.items() if len(chosen)}
    say_read(settings.data or f"the built-in {settings.built_in}", counts | {"columns": listed(table.names)})

    mixture = None if run.resumes else first_mixture(run, training)
    model = build_model(run)
    model.start_as_gaussian(torch.from_numpy(training[:GAUSSIAN_ROWS]))
    if mixture is not None:
        model.start_as(mixture)
    schedule = schedule_for(len(training), settings)
    jittered = Jittered(training, model.root.numpy(), settings)
    learner = build_learner(
        settings.optimizer,
        model.parameters(),
        peak=settings.lr,
        lr=sw.cosine(settings.lr, over=schedule, warmup="5%"),
        clip=None if settings.preset else sw.GlobalNorm(5.0),
        cntk_options={"momentum": cntk.momentum_schedule_per_sample(0.99)} if settings.preset else None,
    )
    run.fit(
        run.trainer(model, objective, learner, average=settings.average),
        run.batches(jittered),
        until=schedule,
        validation=sw.Batches(validation, EVALUATION_BATCH) if len(validation) else None,
    )


def first_mixture(run: sw.Run[Settings], training: np.ndarray) -> Mixture | None:
    """Choose the base's number of Gaussians, and return the mixture that the flow starts as, unless it has weights."""
    origin = run.settings.init_from
    if origin is not None and (origin / "facts.json").is_file():
        run.remember(components=run.facts_of(origin).get("components", 1))
        return None
    fits = mixtures(torch.tensor(training[:MIXTURE_ROWS]), run.settings.components)
    mixture, _ = max(fits, key=lambda fit: fit[1])
    run.remember(components=len(mixture.shares))
    return mixture


def schedule_for(rows: int, settings: Settings) -> str:
    steps = min(max(EPOCHS * rows // settings.batch, FEWEST_STEPS), MOST_STEPS)
    return f"{steps} steps" if settings.schedule == AUTO else settings.schedule


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    table = data_of(run, run.facts["columns"])
    pool = pool_of(run, table)
    chosen = pool.to_score(run.settings.split)
    rows, trainer = taken(table, chosen), run.evaluator(run.load(build_model(run)), objective)
    metrics = trainer.evaluate(sw.Batches(rows, EVALUATION_BATCH))
    groups = None if pool.groups is None else picked(list(pool.groups), chosen)
    metrics |= sw.interval("nll", -log_density(trainer, rows), groups=groups)

    def mixture_scores(trained: sw.Run[Settings]) -> Scores | None:
        own = table if trained is run else data_of(trained, run.facts["columns"])
        own_pool = pool if trained is run else pool_of(trained, own)
        splits = own_pool.as_trained()
        return None if splits is None else score_mixtures(own, shuffled(own_pool, splits), run.settings, rows)

    return metrics | strongest(fitted_to_training(run, mixture_scores), lower=["nll"])


def score_mixtures(table: Table, rows: Rows, settings: Settings, scored: np.ndarray) -> Scores:
    """The mixtures need no validation split, so they learn from it too, unless it is being scored."""
    scores = {}
    known = rows["train"] if settings.split == "validation" else np.concatenate([rows["train"], rows["validation"]])
    for mixture, _ in mixtures(torch.tensor(table.values[known[:MIXTURE_ROWS]])):
        total = sum(float(mixture.log_density(torch.tensor(block)).sum()) for block in in_blocks(scored))
        size = len(mixture.shares)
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
    tables = [read(run, path, names, options) for path in inputs]
    given = np.concatenate([np.empty((0, len(names))), *(table.values for table in tables)])
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
    trainer = run.evaluator(run.load(build_model(run)))
    if out is not None and is_plot:
        samples = draw(trainer, PLOT_SAMPLES, len(names), options.seed)
        plot.plot_density(out, names, axes_of(options, names), partial(log_density, trainer), samples, given)
    elif options.axes:
        raise sw.UserError("--axes belongs to a plot; give --out a name such as density.png")
    elif inputs:
        scored = zip(rows_as_given(tables), log_density(trainer, given)[:, None], strict=True)
        write_predictions(out, ["log_density"], scored, delimiter=",", printed_header=True)
    else:
        write_table(out, names, draw(trainer, options.count, len(names), options.seed))


def export(run: sw.Run[Settings]) -> sw.Export:
    model, names = run.load(build_model(run)), run.facts["columns"]
    stated = {name: f", in {unit}" for name, unit in run.facts.get("units", {}).items()}
    return sw.Export(
        PortableFlow(model),
        inputs={"rows": model.from_noise(torch.randn(16, len(names), dtype=torch.float64))},
        outputs=["log_density"],
        dynamic={"rows": {0: "batch"}},
        documents={"columns.txt": "".join(f"{name}\n" for name in names)},
        instructions=(
            "- `rows` has these columns, in this order, as they stand in the table. The model standardises them "
            "itself.\n"
            + "".join(f"  {at + 1}. `{name}`{stated.get(name, '')}\n" for at, name in enumerate(names))
            + "- `log_density` is the natural logarithm of each row's density, in those units."
        ),
    )


def build_model(run: sw.Run[Settings]) -> Flow:
    settings, facts = run.settings, run.facts
    return Flow(len(facts["columns"]), settings.layers, settings.width, settings.bins, facts["components"])


def data_of(run: sw.Run[Settings], columns: tuple[str, ...]) -> Table:
    if run.settings.data is not None:
        table = read(run, run.settings.data, columns, run.settings)
        check_unsplit(run, [run.settings.data])
        return table
    random = np.random.RandomState(0)
    side, noise = random.choice([-1.0, 1.0], (BUILT_IN_ROWS, 1)), random.randn(BUILT_IN_ROWS, 2)
    if run.settings.built_in == "blobs":
        rows = side * [4.0, 0.0] + noise
    else:
        angle = random.uniform(0, np.pi, BUILT_IN_ROWS)
        rows = side * np.column_stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25]) + 0.1 * noise
    # Rounded, so that the rows' hashes survive another machine's last bit of a sine.
    return Table(["x", "y"], rows.round(4), [])


def read(run: sw.Run[Settings], path: Path, columns: tuple[str, ...], form: Settings | PredictOptions) -> Table:
    table = read_table(
        path, columns=columns, decimal=form.decimal, header_line=form.header_line, without=run.settings.group_by
    )
    for line in table.notes:
        note(line)
    for name, unit in table.units.items():
        if units.differ(unit, trained := run.facts.get("units", {}).get(name, "")):
            raise sw.UserError(f"{path}: {name!r} is in {unit}, and the run was trained in {trained}; convert it")
    return table


def rows_as_given(tables: list[Table]) -> Iterator[Given]:
    """Yield all the cells of each row, with those that the flow reads as numbers."""
    for table in tables:
        for cells, values in zip(table.whole_rows(), table.values, strict=True):
            numbers = dict(zip(table.names, values, strict=True))
            names = [name for name, _ in cells]
            # A table without a header has only the run's columns, in order.
            yield (
                [(name, numbers.get(name, cell)) for name, cell in cells]
                if {*numbers} <= {*names}
                else [*numbers.items()]
            )


def pool_of(run: sw.Run[Settings], table: Table) -> Pool:
    settings = run.settings
    return Pool(
        run,
        sw.HoldOut.keys(table.values),
        partial(earlier.table, run.facts, table.values, settings.test_every, settings.validation_share),
        groups=[cell_in(row, settings.group_by) for row in table.whole_rows()] if settings.group_by else None,
    )


def shuffled(pool: Pool, splits: Rows) -> Rows:
    """Order the rows by their hashes, so that the first ones stand for all, however the table is sorted."""
    if is_from_earlier_release(pool.run):
        return splits
    return {part: rows[np.argsort(pool.keys[rows], kind="stable")] for part, rows in splits.items()}


def taken(table: Table, rows: np.ndarray) -> np.ndarray:
    return mapped_rows(in_blocks(table.values, rows), np.float64, [len(table.names)])


def log_density(trainer: sw.Trainer, rows: np.ndarray) -> np.ndarray:
    return np.asarray(trainer.predict(sw.Batches(rows, EVALUATION_BATCH)).numpy())


def draw(trainer: sw.Trainer, count: int, columns: int, seed: int) -> np.ndarray:
    normal = np.random.default_rng(seed).standard_normal((count, columns))
    uniform = np.random.default_rng([seed, 1]).random(count)
    return np.asarray(trainer.predict(sw.Batches((normal, uniform), EVALUATION_BATCH), Flow.sample).numpy())


def axes_of(options: PredictOptions, names: list[str]) -> list[int]:
    for name in options.axes:
        if name not in names:
            raise sw.UserError(f"--axes: the flow has no column {name!r}; {suggest(name, names)}")
    if len(options.axes) > min(2, len(set(options.axes))):
        raise sw.UserError(f"--axes names {list(options.axes)}; give one column, or two different ones")
    return [names.index(name) for name in options.axes or names[:2]]
