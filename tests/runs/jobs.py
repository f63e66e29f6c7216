"""Training runs to kill."""

import multiprocessing
import os
import random
import time
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed import TCPStore

import samplewise as sw
from tests import problems
from tests.parallel.layouts import Stacked
from tests.parallel.same_bits import classification, sentences
from tests.problems import PAD, mlp, regression, sgd, squared_error
from tests.processes import FORKS

STEPS = 60


def fit(trainer, data, callbacks, validation=None):
    trainer.fit(
        data,
        until=f"{STEPS} steps",
        validation=validation or sw.Batches(regression(21, seed=1), 8),
        validate_every="7 steps",
        report_every="3 steps",
        checkpoint_every="2 steps",
        callbacks=[*callbacks, sw.Plateau(0.9, min_delta=0.01)],
    )


def augmented(folder, callbacks):
    model = mlp(noisy=True)
    rate, betas = sw.cosine(0.01, over=f"{STEPS} steps"), (0.9, sw.half_life("500 samples"))
    learner = sw.Learner(torch.optim.AdamW(model.parameters(), eps=1e-3), lr=rate, betas=betas, clip=sw.GlobalNorm(1))
    trainer = sw.Trainer(model, squared_error, learner, run_dir=folder, average="5 steps")
    fit(trainer, sw.Batches(problems.Augmented(101), 12, 4, loaders=2), callbacks)


def tied(folder, callbacks):
    model, examples = problems.Tagger(), problems.sentences(50)
    first = sw.Learner(torch.optim.Adadelta(model.parameters()), until="25 steps")
    trainer = sw.Trainer(model, problems.two_denominators, [first, sgd(model, start="25 steps")], run_dir=folder)
    data = sw.Batches(examples, 8, 3, lengths=[len(tokens) for tokens, _ in examples], collate=sw.pad(0, PAD))
    fit(trainer, data, callbacks, data)


def phases(folder, callbacks):
    model, phases = problems.adversaries()
    fit(sw.Trainer(model, phases=phases, run_dir=folder), sw.Batches(regression(), 12, 4), callbacks)


def streams(folder, callbacks):
    model, data = problems.Recurrent(dropout=0.2), sw.Streams(problems.token_stream(400), 6, 5, 2)
    fit(sw.Trainer(model, problems.next_token, sgd(model), run_dir=folder), data, callbacks, data)


def blocks(folder, callbacks):
    model = mlp(noisy=True)
    learner = sgd(model, 0.01, sync=sw.BlockMomentum("9 steps", warm_start="3 steps"))
    fit(sw.Trainer(model, squared_error, learner, run_dir=folder), sw.Batches(regression(), 12, 4), callbacks)


def sharded_and_ordered(folder, callbacks, shard=True):
    model = nn.Sequential(
        nn.Linear(4, 41), nn.BatchNorm1d(41), nn.Tanh(), nn.Dropout(0.1), nn.Linear(41, 1), nn.Flatten(0)
    )
    rate = sw.cosine(0.01, over=f"{STEPS} steps")
    learner = sw.Learner(torch.optim.AdamW(model.parameters()), lr=rate, clip=sw.GlobalNorm(1), sync=sw.Ordered())
    trainer = sw.Trainer(model, squared_error, learner, run_dir=folder, average="5 steps", shard=shard)
    data = tuple(part.float() for part in regression(44))
    fit(trainer, sw.Batches(data, 12, 4), callbacks, sw.Batches(data, 22))


def divisible(folder, callbacks, shard):
    model = Stacked(layers=1).double()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-5)
    trainer = sw.Trainer(model, classification, optimizer, run_dir=folder, average="5 steps", shard=shard)
    fit(trainer, sw.Batches(sentences(44), 12, 4), callbacks, sw.Batches(sentences(8), 4))


class Walker:
    def __init__(self, rank):
        self.place = np.full(4, float(rank))

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def own_loop(folder, callbacks):
    model, walker = mlp(noisy=True), Walker(int(os.environ["RANK"]))
    trainer = sw.Trainer(model, squared_error, sgd(model, 0.01), run_dir=folder, state={"walker": walker})
    for _ in trainer.rounds(until=f"{STEPS} steps", checkpoint_every="2 steps", callbacks=callbacks):
        walker.place = 0.9 * walker.place + np.random.randn(4) * random.random()
        inputs = torch.randn(6, 4, dtype=torch.float64) + torch.from_numpy(walker.place)
        trainer.step((inputs, inputs.sum(1).sin()))


class Job:
    """`function` on `workers` processes. It waits at step `hold_at` until `hold_at` is changed."""

    def __init__(self, function, folder, workers=1, hold_at=-1):
        # As under torchrun, the store is there first. A worker that came before the leader would wait half a second.
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port = self._store.port
        self.folder = Path(folder)
        self.step, self.hold_at = FORKS.RawValue("i", 0), FORKS.RawValue("i", hold_at)
        self.processes = [
            FORKS.Process(target=_work, args=(function, folder, rank, workers, port, self.step, self.hold_at))
            for rank in range(workers)
        ]
        for process in self.processes:
            process.start()

    def wait_for(self, condition, pause=0.0002):
        waited, last = 0.0, time.monotonic()
        while not condition():
            assert not wait([process.sentinel for process in self.processes], pause), "a worker has ended"
            waited += min(1.0, -last + (last := time.monotonic()))  # the clock goes on while all is suspended
            assert waited < 120, f"the job hangs after step {self.step.value}"

    def is_writing(self):
        return any(self.folder.glob("checkpoints/.*.partial"))

    def kill(self):
        for process in self.processes:
            process.kill()
        self.join()

    def join(self, timeout=120):
        for process in self.processes:
            process.join(timeout)
            process.kill()
        return [process.exitcode for process in self.processes]


def _work(function, folder, rank, workers, port, step, hold_at):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(workers), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sw.setup(0, device="cpu")

    def tell(trainer):
        step.value = max(step.value, trainer.clock.steps)
        while trainer.clock.steps == hold_at.value:
            time.sleep(0.01)

    function(folder, [sw.Every("1 step", tell)])
