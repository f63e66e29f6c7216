"""A simulated cluster: this process is the leader of 8, 64 or 512 workers on PyTorch's fake process group.

python -m benchmarks.cluster [8B] [70B] [8] [64] [512]

The model's tensors are fake, so they have shapes and no values, and nothing is sent. Memory is that of the live
tensors, taken at each collective and at the loss. The trainer's checkpoint goes through its own code, with files that
stand for the bundles of all workers. The other workers answer each message as this one does.
The hand-written loop's files are those of the plans that `torch.distributed.checkpoint` makes.
"""

import contextlib
import gc
import hashlib
import json
import pickle
import sys
import tempfile
import weakref
from collections import Counter
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

import samplewise as sw
from benchmarks.timing import FORKS, in_new_process
from samplewise.parallel.workers import Workers
from samplewise.runs import bundles, checkpoint_files, receipts
from samplewise.tensors import local
from tests.parallel.layouts import Collectives

SIZES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "tiny": {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8},
}
TOKENS = 2048


class Meter(Collectives):
    """Also follows the live tensors' bytes, and answers 1 where the host reads a fake value."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, None

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._local_scalar_dense.default and isinstance(arguments[0], FakeTensor):
            return 1.0 if arguments[0].is_floating_point() else arguments[0].dtype is torch.bool or 1
        result = super().__torch_dispatch__(function, types, arguments, options)
        for each in tree_leaves(result):
            if isinstance(each, FakeTensor) and each.device.type == "cpu":
                storage = each.untyped_storage()
                self.sizes.setdefault(id(storage), weakref.ref(storage, partial(self.drop, id(storage))))
        if self.peak is not None and ("c10d" in function.namespace or "softmax" in function.__name__):
            self.peak = max(self.peak, sum(each().nbytes() for each in [*self.sizes.values()] if each() is not None))
        return result

    def drop(self, key, _):
        self.sizes.pop(key, None)


def llama(size, device):
    config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **SIZES[size])
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config)
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model.train()


def losses(model, tokens):
    logits = model(input_ids=tokens, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0].float(), tokens[0], reduction="none")


def second_step(step, meter):
    step()
    meter.calls.clear(), meter.bytes.clear()
    meter.peak = 0
    step()
    on_device = [kind for kind in meter.calls if kind != "messages"]
    calls, sent = (sum(each[kind] for kind in on_device) for each in (meter.calls, meter.bytes))
    peak, meter.peak = meter.peak, None
    return [f"{peak / 1e9:.1f}", calls, f"{sent / 1e9:.1f}"]


def by_hand(size, meter, _):
    from torch.distributed.checkpoint.default_planner import (
        create_default_global_save_plan,
        create_default_local_save_plan,
    )

    model = llama(size, "meta")
    with _disable_current_modes():
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.to_empty(device="cpu").parameters())

    def step():
        losses(model, torch.zeros(1, TOKENS, dtype=torch.int64)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    row = second_step(step, meter)
    state = {
        f"{name}.{key}": optimizer.state[each].get(key, each)
        for name, each in model.named_parameters()
        for key in ("weight", "exp_avg", "exp_avg_sq")
    }
    own = sum(local(each).nbytes for each in state.values())
    with _disable_current_modes():
        # Each worker adds as much to the metadata, which the leader writes and everybody reads.
        _, metadata = create_default_global_save_plan(
            [create_default_local_save_plan(state, True)], rewrite_index_hints=False
        )
    chunks = [(each.chunks, name) for name, each in metadata.state_dict_metadata.items()]
    index = len(pickle.dumps(chunks)) * dist.get_world_size()
    return [*row, 0, 0, *[2, f"{(own + index) / 1e9:.2f}"] * 2, f"{index / 1e6:.1f}"]


class Disk:
    """Counts the files that this worker writes and opens. A bundle's file holds nothing but its size."""

    def __init__(self):
        self.sizes, self.written, self.read = {}, {}, {}

    def store_large(self, folder, parts, earlier):
        listing = {}
        for part, tensors in parts.items():
            for name in [name for name, each in tensors.items() if part == "bundles"]:
                key = listing.setdefault(part, {})[name] = hashlib.sha256(name.encode()).hexdigest()
                self.sizes[key] = self.written[key] = tensors.pop(name).nbytes
                (folder / "tensors").mkdir(exist_ok=True)
                (folder / "tensors" / f"{key}.safetensors").touch()
        if own := listing.get("bundles"):
            self.leave_receipts(folder, own)
        return listing

    def leave_receipts(self, folder, own):
        """Those of the leader's two children, for all other workers."""
        for child in (1, 2):
            ranks = range(child, dist.get_world_size(), 2)
            names = [bundles.stored_name(name.rpartition("@")[0], rank) for name in own for rank in ranks]
            text = json.dumps({name: hashlib.sha256(name.encode()).hexdigest() for name in names})
            self.written[child] = (folder / f"receipt-token-{child}.json").write_text(text)

    def load_large(self, checkpoint, checksums, *, checks=True):
        self.read |= {key: self.sizes[key] for key in checksums}  # another worker's would be a KeyError
        return {key: torch.empty(self.sizes[key], dtype=torch.uint8) for key in checksums}


def ours(size, meter, folder):
    disk, messages = Disk(), Counter()

    def real(function, *, counts=False):
        """The host's own numbers, such as messages and the generators' state, have values."""

        def call(*arguments, **options):
            messages["sent"] += counts
            with _disable_current_modes():
                return function(*arguments, **options)

        return call

    def trainer():
        model = llama(size, "cpu")
        learner = sw.Learner(torch.optim.AdamW(model.parameters()), clip=sw.GlobalNorm(1.0))
        return sw.Trainer(model, losses, learner, precision="bf16", shard=True, run_dir=folder)

    with contextlib.ExitStack() as patches:
        for owner, name, replacement in stand_ins(disk, real, messages):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        first = trainer()

        def step():
            messages.clear()
            first.step(torch.zeros(1, TOKENS, dtype=torch.int64))

        row = [*second_step(step, meter), messages["sent"], messages["bytes"]]
        first._saver.save()
        first._saver.release()
        small = {each.name: each.stat().st_size for each in folder.glob("checkpoints/step-*/*") if each.is_file()}
        assert trainer().clock.steps == 2
    for files in (disk.written | small, disk.read | small):
        row += [len(files), f"{sum(files.values()) / 1e9:.2f}"]
    return [*row, f"{sum(small.values()) / 1e6:.1f}"]


def stand_ins(disk, real, messages):
    """What needs values, which fake tensors lack."""
    from samplewise import seeds
    from samplewise.learners.fused import FusedStep
    from samplewise.parallel.sharded import blocks, building, model, references, summing
    from samplewise.runs import encoding

    def as_all_alike(self, tensor):
        messages["bytes"] += 2 * tensor.nbytes * (self.count - 1)
        return [tensor] * self.count

    def swap(self, incoming, outgoing):
        messages["bytes"] += sum(each.nbytes for each in (*incoming.values(), *outgoing.values()))

    def gather_on_leader(self, parcel):
        """Of the others, a checkpoint takes the generators and no optimizer."""
        if not isinstance(parcel, tuple):
            return [parcel] * self.count
        own = {"dict": [part for part in parcel[0]["dict"] if part[0] != "learned"]}
        return [parcel, *[(own, {})] * (self.count - 1)]

    def save_file(tensors, *arguments, stock=checkpoint_files.save_file, **options):
        ones = {name: torch.ones(each.shape, dtype=each.dtype) for name, each in tensors.items()}
        own = {name: each for name, each in ones.items() if "generators" in name}
        ones |= {
            f"{name}{rank}": each.clone() for name, each in own.items() for rank in range(1, dist.get_world_size())
        }
        stock(ones, *arguments, **options)

    def tolist(tensor, stock=torch.Tensor.tolist):
        return np.ones(tensor.shape).tolist() if isinstance(tensor, FakeTensor) else real(stock)(tensor)

    def hand_over(old, new, *_):
        """A fake tensor cannot become a reference."""
        successors[old] = new

    def follow(optimizers):
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"][:] = [successors.get(each, each) for each in group["params"]]
        successors.clear()

    successors = {}
    yield building, "hand_over", hand_over
    yield summing, "read", lambda drifts, device: [0.0] * len(drifts)
    for kind in (torch.Tensor, FakeTensor):
        yield kind, "tolist", tolist
    yield references, "follow", follow
    yield blocks, "_has_rows", lambda parameter: True
    yield Workers, "_gather_tensor", as_all_alike
    yield Workers, "_swap", swap
    yield Workers, "gather_on_leader", gather_on_leader
    for name in ("gather_bytes", "gather", "from_leader"):
        yield Workers, name, real(getattr(Workers, name), counts=True)
    for owner, name in (
        (seeds, "capture"),
        (model, "meshes_for"),
        (checkpoint_files, "read"),
        (encoding, "decode"),
        (encoding, "_fits"),
    ):
        yield owner, name, real(getattr(owner, name))
    yield checkpoint_files, "save_file", save_file
    yield seeds, "restore", lambda state, device: None
    yield encoding, "_has_memory", lambda tensor: True
    yield FusedStep, "__call__", lambda *_, **__: False
    yield checkpoint_files, "store_large", disk.store_large
    yield checkpoint_files, "load_large", disk.load_large
    yield receipts.secrets, "token_hex", lambda size: "token"


def simulate(contender, size, count):
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    sw.setup(0, device="cpu")
    # DTensor takes fake tensors for a sign of tracing, and would work out each operator's placement anew.
    ShardingPropagator.propagate_op_sharding_non_cached = cache(ShardingPropagator.propagate_op_sharding_non_cached)
    # The leader takes the first of these pieces, and making the others would be most of the time.
    _fsdp_param._chunk_with_empty = lambda tensor, pieces, dim: [tensor.narrow(dim, 0, -(-tensor.size(dim) // pieces))]
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder, FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
        return contender(size, meter, Path(folder))


if __name__ == "__main__":
    FORKS.set_forkserver_preload(["samplewise.engine.trainer", "transformers.models.llama.modeling_llama"])
    header = "Model, Workers, Loop, Memory (GB), Collectives, Their GB, Host messages, Their bytes, "
    header += "Files saved, GB, Files read, GB, Of these the index (MB)"
    print("|", " | ".join(header.split(", ")), "|")
    for size in [each for each in sys.argv[1:] if each in SIZES] or ["8B", "70B"]:
        for count in [int(each) for each in sys.argv[1:] if each.isdigit()] or [8, 64, 512]:
            for name, contender in (("samplewise", ours), ("by hand", by_hand)):
                row = size, count, name, *in_new_process(simulate, contender, size, count)
                print("|", " | ".join(map(str, row)), "|", flush=True)
