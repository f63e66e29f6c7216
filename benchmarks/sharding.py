"""The same bits on 1 to 4 workers, what they cost, and a sharded model's memory and speed.

python -m benchmarks.sharding [bits] [ordered] [memory] [speed] [recipe]
"""

import contextlib
import hashlib
import io
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import samplewise as sw
from benchmarks.timing import interleaved, show_ratio, table
from samplewise.products import Products
from tests.memory import megabytes
from tests.parallel import same_bits
from tests.parallel.forks import on_workers
from tests.parallel.same_bits import Transformer, classification, sentences
from tests.recipes.tiny import llm
from tests.support import cli

LENGTH, ROWS, MICRO_BATCHES = 64, 4, 8


def adamw(model, **options):
    return sw.Learner(torch.optim.AdamW(model.parameters()), clip=sw.GlobalNorm(1.0), **options)


def checksums(shard):
    found = []
    for build, data in ((Transformer, sentences(300)), (same_bits.cnn, same_bits.pictures(300))):
        sw.setup(0, device="cpu")
        model = build()
        trainer = sw.Trainer(model, classification, adamw(model, sync=sw.Ordered()), shard=shard)
        with contextlib.redirect_stderr(io.StringIO()):
            metrics = trainer.fit(sw.Batches(data, 10, 2), until="300 steps")
        tensors = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()]
        content = b"".join(each.numpy().tobytes() for each in tensors) + repr(metrics).encode()
        found.append(hashlib.sha256(content).hexdigest()[:8])
    return found


def bits():
    rows = [[shard, count, *on_workers(count, checksums, shard)[0]] for shard in (False, True) for count in range(1, 5)]
    table("Weights, buffers and metrics after 300 steps", ["sharded", "workers", "Transformer", "CNN"], rows)


def language_model():
    torch.manual_seed(0)
    return Transformer(words=1000, width=256, layers=4)


def steps_of(trainer, data, steps):
    batches = sw.Batches(data, ROWS * MICRO_BATCHES, ROWS)

    def run():
        trainer.fit(batches, until=f"{trainer.clock.steps + steps} steps")

    return run


def ordered_and_all_reduce():
    sw.setup(device="cpu")
    data, runs = sentences(320, LENGTH, 1000), {}
    for sync in (sw.Ordered(), sw.AllReduce()):
        model = language_model()
        runs[sync] = steps_of(sw.Trainer(model, classification, adamw(model, sync=sync)), data, 3)
    return show_ratio(*interleaved(runs, 21).values())


def ordered():
    table("Time with Ordered, over time with AllReduce", ["2 workers"], [on_workers(2, ordered_and_all_reduce)[:1]])


def ours_and_fsdp():
    sw.setup(device="cpu")
    data, model, peer = sentences(320, LENGTH, 1000), language_model(), language_model()
    trainer = sw.Trainer(model, classification, adamw(model), shard=True)
    for module in (*peer.blocks, peer):
        fully_shard(module)
    optimizer, workers = torch.optim.AdamW(peer.parameters(), fused=True), trainer.workers

    products = Products(peer, trainer.device)  # the loop gets the trainer's faster kernels, which would hide its costs

    def micro_batches():
        own = torch.randperm(320)[: ROWS * MICRO_BATCHES].split(ROWS)[workers.rank :: workers.count]
        return [(data[0][rows], data[1][rows]) for rows in own]

    def ours():
        trainer.step(*micro_batches())

    def by_hand():
        for batch in (own := micro_batches()):
            with products:
                (classification(peer, batch)["loss"].mean() / len(own)).backward()
        nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return show_ratio(*interleaved({"ours": ours, "by hand": by_hand}, 35).values())


def speed():
    table("Time with shard=True, over that of an FSDP2 loop", ["2 workers"], [on_workers(2, ours_and_fsdp)[:1]])


def peak_of_a_run(folder, device, shard):
    sw.setup(device="cpu")
    with torch.device(device):
        model = Transformer(words=2000, width=832, layers=12)
    trainer, peaks = sw.Trainer(model, classification, adamw(model), run_dir=folder, shard=shard), []
    with contextlib.redirect_stderr(io.StringIO()):
        note = sw.Every("6 steps", lambda _: peaks.append(megabytes("VmHWM")))
        trainer.fit(sw.Batches(sentences(8, 16, 2000), 4, 1), until="6 steps", callbacks=[note])
    return sum(each.numel() for each in model.parameters()), peaks[0], megabytes("VmHWM")


def memory():
    rows, ways = [], {"not sharded": ("cpu", False), "sharded": ("cpu", True), "from the meta device": ("meta", True)}
    for name, way in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            sizes, training, saving = zip(*on_workers(4, peak_of_a_run, folder, *way), strict=True)
        rows.append([name, f"{max(training):.0f}", f"{max(saving):.0f}"])
    table(f"The highest peak of 4 workers, in MB, for {sizes[0]:,} parameters", ["", "training", "and saving"], rows)


def peak_of_a_command(*words):
    cli(*words)
    return megabytes("VmHWM")


def write_a_model(folder):
    """Return the flags for tiny data, and a Llama of 100M parameters in place of the tiny one."""
    import transformers

    flags, _ = llm.make(folder)
    flags = flags[: flags.index("--lora")]  # all weights are trained
    place = Path(flags[flags.index("--model") + 1])
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 14, "num_attention_heads": 12}
    words = len(transformers.AutoTokenizer.from_pretrained(place))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=max(words, 2000), **sizes))
    model.save_pretrained(place)
    return flags, model.num_parameters()


def recipe():
    with tempfile.TemporaryDirectory() as scratch:
        [(flags, size)], rows = on_workers(1, write_a_model, Path(scratch)), []
        for count, more in ((1, []), (4, ["--shard"])):
            run, sizes = Path(scratch, str(count)), ["--batch", 4, "--micro-batch", 1, "--precision", "fp32"]
            words = "train", "llm", *flags, *sizes, *more, "--until", "2 steps", "--run", run
            peaks = max(on_workers(count, peak_of_a_command, *words)), *on_workers(1, peak_of_a_command, "export", run)
            rows.append([f"{count}, sharded" if more else count, *map(round, peaks)])
    table(f"The highest peak, in MB, for {size:,} parameters", ["workers", "train llm", "export"], rows)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    for part in (bits, ordered, memory, speed, recipe):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
