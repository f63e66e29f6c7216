"""One epoch of the same training, with Adam and global-norm clipping, in each contender.

A contender takes a workload and its model, and returns a function that trains for one more epoch.
"""

import logging
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samplewise as sw
from benchmarks.workloads import PAD, loss_of

collate = sw.pad(0, PAD)


def device_of(model):
    return next(model.parameters()).device


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def loader(workload):
    if workload.lengths:
        return DataLoader(workload.data, workload.batch, shuffle=True, collate_fn=collate)
    return DataLoader(TensorDataset(*workload.data), workload.batch, shuffle=True)


def sliced(workload):
    """Batches as an expert makes them: one gather each, or sorted by length."""
    if workload.lengths:
        groups = torch.tensor(workload.lengths).argsort().split(workload.batch)
        for group in torch.randperm(len(groups)).tolist():
            yield collate([workload.data[index] for index in groups[group].tolist()])
    else:
        inputs, targets = workload.data
        for index in torch.randperm(len(inputs)).split(workload.batch):
            yield inputs.index_select(0, index), targets.index_select(0, index)


def moved(batches, device, pinned=False):
    if device.type == "cpu":
        return batches
    return (
        [(part.pin_memory() if pinned else part).to(device, non_blocking=pinned) for part in batch] for batch in batches
    )


def update(model, optimizer, batch, backward=torch.Tensor.backward, **clipping):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, **clipping)
    optimizer.step()
    return loss


def floor(workload, model):
    """Forward and backward alone, on batches made beforehand."""
    parameters, batches = list(model.parameters()), list(moved(sliced(workload), device_of(model)))

    def epoch():
        for batch in batches:
            torch.autograd.grad(loss_of(model, batch), parameters)

    return epoch


def objective(model, batch):
    losses = loss_of(model, batch, reduction="none")
    return losses if batch[0].ndim != 3 else sw.mean(losses, mask=batch[1].flatten() != PAD)


def fit(workload, model, objective=objective, micro_size=None, on_end=lambda: None, **options):
    """With a run folder and all safeguards on. No peer saves, so the closing checkpoint is not timed."""

    class Stopwatch(sw.Callback):
        def on_end(self, trainer):
            self.stopped = now()
            on_end()

    folder, stopwatch = tempfile.TemporaryDirectory(), Stopwatch()
    learner = sw.Learner(torch.optim.Adam(model.parameters()), clip=sw.GlobalNorm(1.0))
    trainer = sw.Trainer(model, objective, learner, run_dir=folder.name, device=device_of(model), **options)
    lengths = workload.lengths
    batches = sw.Batches(workload.data, workload.batch, micro_size, lengths=lengths, collate=lengths and collate)

    def epoch(folder=folder):
        trainer.fit(batches, until=f"{trainer.clock.epochs + 1} epochs", callbacks=[stopwatch])
        return stopwatch.stopped

    return epoch


def hand_tuned(workload, model):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch():
        for batch in moved(sliced(workload), device_of(model), pinned=True):
            update(model, optimizer, batch, foreach=True)

    return epoch


def plain(workload, model):
    optimizer = torch.optim.Adam(model.parameters())

    def epoch():
        for batch in moved(loader(workload), device_of(model)):
            update(model, optimizer, batch)

    return epoch


def ignite(workload, model):
    from ignite.engine import Engine

    optimizer, device = torch.optim.Adam(model.parameters()), device_of(model)
    engine = Engine(lambda _, batch: update(model, optimizer, [part.to(device) for part in batch]).item())

    def epoch():
        engine.run(loader(workload))

    return epoch


def accelerate(workload, model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device_of(model).type == "cpu")
    model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader(workload))

    def epoch():
        for batch in batches:
            update(model, optimizer, batch, accelerator.backward)

    return epoch


def lightning(workload, model):
    """Timed from its first batch to its last, which leaves out building its trainer."""
    import lightning as L

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    optimizer, device = torch.optim.Adam(model.parameters()), device_of(model)

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = loss_of(self.model, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return optimizer

        def on_train_start(self):
            self.started = now()

        def on_train_end(self):
            self.seconds = now() - self.started

    def epoch():
        started, module = now(), Module()
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        L.Trainer(max_epochs=1, gradient_clip_val=1.0, accelerator=device.type, devices=1, **quiet).fit(
            module, loader(workload)
        )
        model.to(device)
        return started + module.seconds

    return epoch


CONTENDERS = {
    "floor": floor,
    "samplewise": fit,
    "hand-tuned loop": hand_tuned,
    "plain loop": plain,
    "Ignite": ignite,
    "Accelerate": accelerate,
    "Lightning": lightning,
}
