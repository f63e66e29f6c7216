"""Time per update and peak memory of real-size jobs on one GPU, in bf16 with clipping.

Each contender has a process of its own, and calls `tick` after every update.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import nn

import samplewise as sw
from benchmarks.gpu_jobs import JOBS
from benchmarks.stopwatch import Stopwatch, Timed
from samplewise.engine.loop.step import Step

ROUNDS = 3


def micro_batches(job, count):
    """As a loader would give them: gathered on the host, and padded to their longest."""
    for _ in range(count * job.batch // job.micro_batch):
        rows = torch.randint(len(job.data[0]), (job.micro_batch,))
        inputs, targets = (part[rows] for part in job.data)
        yield inputs[:, : (inputs != 0).sum(1).max()] if job.is_padded else inputs, targets


def plain(job, device, updates, tick):
    model, parts = job.build().to(device).train(), job.batch // job.micro_batch
    optimizer = job.optimizer(model)
    for number, batch in enumerate(micro_batches(job, updates), start=1):
        with torch.autocast(device.type, torch.bfloat16):
            loss = job.losses(model, [part.to(device, non_blocking=True) for part in batch]).mean()
        (loss / parts).backward()
        if number % parts == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            tick(number // parts)


def accelerate(job, device, updates, tick):
    from accelerate import Accelerator

    parts, model = job.batch // job.micro_batch, job.build().train()
    accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="bf16", gradient_accumulation_steps=parts)
    model, optimizer = accelerator.prepare(model, job.optimizer(model))
    for number, batch in enumerate(micro_batches(job, updates), start=1):
        with accelerator.accumulate(model):
            accelerator.backward(job.losses(model, [part.to(device) for part in batch]).mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if number % parts == 0:
            tick(number // parts)


def lightning(job, device, updates, tick):
    import lightning as L

    parts = job.batch // job.micro_batch

    class Module(L.LightningModule):
        def training_step(self, batch):
            return job.losses(self.model, batch).mean()

        def on_train_batch_end(self, outputs, batch, number):
            if (number + 1) % parts == 0:
                tick(self.global_step)

        def configure_optimizers(self):
            return job.optimizer(self.model)

    module = Module()
    module.model = job.build().train()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": parts, "gradient_clip_val": 1.0}
    L.Trainer(accelerator=device.type, devices=1, max_epochs=1, **options, **quiet).fit(
        module, micro_batches(job, updates)
    )


def hugging_face(job, device, updates, tick):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.losses(model, inputs["batch"]).mean()

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tick(state.global_step)

    model, collate = job.build(), sw.pad(0) if job.is_padded else torch.utils.data.default_collate
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=job.micro_batch,
            gradient_accumulation_steps=job.batch // job.micro_batch,
            max_steps=updates,
            bf16=True,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        data = {"train_dataset": job.examples(), "data_collator": lambda rows: {"batch": list(collate(rows))}}
        Trainer(
            model, arguments, callbacks=[Ticks()], optimizers=(job.optimizer(model, fused=True), None), **data
        ).train()


def expert(job, device, updates, tick, captures=False, mode=None):
    """Compiled and fused, with data of one length on the GPU. The limit `captures` the whole update as one graph."""
    torch.backends.cudnn.benchmark, on_gpu = True, device.type == "cuda"
    model, data = job.build().to(device).train(), [part.to(device) for part in job.data]
    if job.has_pictures:
        model.to(memory_format=torch.channels_last)
        data[0] = data[0].contiguous(memory_format=torch.channels_last)
    optimizer, losses = (
        job.optimizer(model, fused=True, capturable=on_gpu),
        torch.compile(job.losses, mode=mode, disable=not on_gpu),
    )
    # A gradient that came from the compiler's own graph is overwritten by its next replay.
    if keeps_gradients := mode and job.micro_batch < job.batch:
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter)

    def update():
        optimizer.zero_grad(set_to_none=not keeps_gradients)
        for rows in torch.randint(len(data[0]), (job.batch,), device=device).split(job.micro_batch):
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                loss = losses(model, [part[rows] for part in data]).mean()
            (loss * job.micro_batch / job.batch).backward()
        optimizer.found_inf = (~nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()).float()
        optimizer.step()

    if captures and on_gpu:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                update()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            update()
        update = graph.replay
    for number in range(1, updates + 1):
        update()
        tick(number)


def ours(job, device, updates, tick, compile=False, deterministic=False):
    sw.setup(0, device=device, deterministic=deterministic)
    model, compile = job.build(), device.type == "cuda" and compile
    learner = sw.Learner(job.optimizer(model), clip=sw.GlobalNorm(1.0))
    data, collate = (job.examples(), sw.pad(0, multiple=32 if compile else 1)) if job.is_padded else (job.data, None)
    trainer = sw.Trainer(model, job.losses, learner, precision="bf16", compile=compile)
    step = Step.__call__  # a callback would make the trainer look for changes, which no other contender does
    Step.__call__ = lambda *given: (step(*given), tick(trainer.clock.steps))[0]
    trainer.fit(sw.Batches(data, job.batch, job.micro_batch, collate=collate), until=f"{updates + 1} steps")


CONTENDERS = {
    "plain": plain,
    "Accelerate": accelerate,
    "Lightning": lightning,
    "Trainer": hugging_face,
    "defaults": ours,
    "deterministic": partial(ours, deterministic=True),
    "expert": expert,
    "reduce-overhead": partial(expert, mode="reduce-overhead"),
    "limit": partial(expert, captures=True),
    "max": partial(ours, compile="max"),
}


def measure(name, contender, options):
    device, job = torch.device("cpu" if options.toy else "cuda"), JOBS[name](options.toy)
    job.steps, profile = (
        1 if options.toy else job.steps,
        options.profile and options.profile / f"{name}-{contender}.txt",
    )
    with (
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        warnings.filterwarnings("error", ".*without CUDA graphs")  # or "max" would time something else
        try:
            stopwatch = Stopwatch(job.steps, 1 if options.toy else job.warm_rounds, ROUNDS, profile)
            CONTENDERS[contender](job, device, job.steps * (job.warm_rounds + ROUNDS + 3), stopwatch)
        except Timed as timed:
            return f"{1000 * timed.seconds:.4g} ms, {timed.megabytes / 1000:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[*JOBS], choices=JOBS)
    parser.add_argument("--contenders", nargs="+", default=[*CONTENDERS], choices=CONTENDERS)
    parser.add_argument("--at-once", type=int, default=1, help="how many warm up side by side, if the memory allows")
    parser.add_argument("--profile", type=Path, help="a folder for each one's kernels and Python calls")
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, to try the script")
    options, context = parser.parse_args(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "samplewise.engine.trainer", "benchmarks.gpu_jobs"])
    pairs, failures = [*product(options.jobs, options.contenders)], 0
    for start in range(0, len(pairs), options.at_once):
        with ProcessPoolExecutor(options.at_once, mp_context=context, max_tasks_per_child=1) as pool:
            futures = {pool.submit(measure, *pair, options): pair for pair in pairs[start : start + options.at_once]}
            for future in as_completed(futures):
                result = f"failed: {error!r:.200}" if (error := future.exception()) else future.result()
                print("|", " | ".join([*futures[future], result]), "|", flush=True)
                if error is not None:
                    failures += 1
                    print(error.__cause__, file=sys.stderr)
    return failures


if __name__ == "__main__":
    sys.exit(main())
