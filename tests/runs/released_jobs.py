"""The jobs whose interrupted runs are stored in `released/`, with the weights that the release went on to reach.

`python -m tests.runs.released_jobs`, under a release's own code, stores its runs. Never write stored ones again.
"""

import contextlib
import shutil
import signal
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import samplewise as sw
from samplewise.compat import cntk
from samplewise.runs.checkpoint_files import FORMAT_VERSION
from tests import problems
from tests.parallel.forks import on_workers
from tests.problems import mlp, regression, sgd, squared_error
from tests.runs.jobs import Walker
from tests.support import cli

STORED = Path(__file__).parent / "released"


def fit(trainer, data, stop, validation=None):
    options = {"validation": validation or sw.Batches(regression(21, seed=1), 8), "validate_every": "3 steps"}
    trainer.fit(data, until="14 steps", report_every="5 steps", callbacks=[*stop, sw.Plateau(0.9, 2)], **options)


def streams(folder, stop):
    model, data = problems.Recurrent(dropout=0.2), sw.Streams(problems.token_stream(400), 6, 5, 2)
    fit(sw.Trainer(model, problems.next_token, sgd(model), run_dir=folder, keep=1), data, stop, data)


def phases(folder, stop):
    model, phases = problems.adversaries()
    fit(sw.Trainer(model, phases=phases, run_dir=folder, keep=1), sw.Batches(regression(), 12, 4), stop)


def average(folder, stop):
    model, gain = mlp(noisy=True), torch.ones((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": [gain], "lr": 1e-4}], eps=1e-3)
    learner = sw.Learner(optimizer, lr=sw.cosine(0.01, over="20 steps"), betas=(0.9, sw.half_life("500 samples")))
    trainer = sw.Trainer(
        model, lambda *given: gain * squared_error(*given), learner, run_dir=folder, keep=1, average="5 steps"
    )
    fit(trainer, sw.Batches(problems.Augmented(), 12, lengths=[index % 5 for index in range(37)]), stop)


def data_loader(folder, stop):
    model, loader = mlp(noisy=True), DataLoader(TensorDataset(*regression(40)), 10, shuffle=True)
    fit(sw.Trainer(model, squared_error, sgd(model), run_dir=folder, keep=1), loader, stop)


def second_fit(folder, stop):
    model = mlp()
    learner = cntk.momentum_sgd(model.parameters(), [0.05, 0.01], 0.9, epoch_size=100)
    trainer = sw.Trainer(model, squared_error, learner, run_dir=folder, keep=1)
    trainer.fit([regression(5, seed) for seed in range(3)], until="4 steps")
    fit(trainer, sw.Batches(regression(), 12, shuffle=False), stop)


def own_loop(folder, stop):
    model, walker = mlp(noisy=True), Walker(0)
    trainer = sw.Trainer(model, squared_error, sgd(model, 0.01), run_dir=folder, keep=1, state={"walker": walker})
    for _ in trainer.rounds(until="14 steps", callbacks=stop):
        walker.place = 0.9 * walker.place + torch.randn(4).numpy()
        inputs = torch.randn(6, 4, dtype=torch.float64) + torch.from_numpy(walker.place)
        trainer.step((inputs, inputs.sum(1).sin()))


def two_workers(folder, stop):
    model = mlp(noisy=True)
    fit(sw.Trainer(model, squared_error, sgd(model), run_dir=folder, keep=1), sw.Batches(regression(), 12), stop)


def block_momentum(folder, stop):
    model = mlp(noisy=True)
    learner = sgd(model, 0.01, sync=sw.BlockMomentum("4 steps", warm_start="1 step"))
    fit(sw.Trainer(model, squared_error, learner, run_dir=folder, keep=1), sw.Batches(regression(), 12, 4), stop)


def recipe(folder, stop):
    sizes = ["--channels", 2, "--width", 4, "--batch", 400, "--schedule", "20 steps"]
    cli("train", "image", *sizes, "--run", folder, "--until", "7 steps" if stop else "14 steps")


ON_ONE_WORKER = [streams, phases, average, data_loader, second_fit, own_loop, recipe]
ON_TWO_WORKERS = [two_workers, block_momentum]


def run_jobs(jobs, parent, interrupts):
    stop = sw.Every("7 steps", lambda trainer: signal.raise_signal(signal.SIGTERM))
    for job in jobs:
        sw.setup(0, device="cpu")
        with (
            contextlib.suppress(sw.Interrupted),
            warnings.catch_warnings(action="error", category=sw.SamplewiseWarning),
        ):
            warnings.filterwarnings("ignore", "the BatchNorm layer")  # two_workers gives no micro-batch size
            job(parent / job.__name__, [stop] * interrupts)


def run_all(parent, interrupts=False):
    run_jobs(ON_ONE_WORKER, parent, interrupts)
    on_workers(2, run_jobs, ON_TWO_WORKERS, parent, interrupts)


def store():
    stored = STORED / f"version_{FORMAT_VERSION}"
    stored.mkdir(parents=True)
    run_all(stored, interrupts=True)
    with tempfile.TemporaryDirectory() as scratch:
        continued = shutil.copytree(stored, Path(scratch, "runs"))
        run_all(continued)
        for run in continued.iterdir():
            shutil.copyfile(run / "model.safetensors", stored / f"{run.name}.safetensors")
            shutil.copyfile(run / "metrics.jsonl", stored / f"{run.name}.jsonl")
            for by_product in ("tensorboard", "pictures"):
                shutil.rmtree(stored / run.name / by_product, ignore_errors=True)


if __name__ == "__main__":
    from tests.runs import released_jobs  # under this name, so that other workers can import its functions

    torch.set_num_threads(1)
    released_jobs.store()
