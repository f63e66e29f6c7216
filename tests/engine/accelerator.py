"""Has the CPU take the engine's paths for a GPU. A graph is a recording of operators, replayed on the same memory."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samplewise import capture
from samplewise.objective import calling

_IDLE = ["graph_pool_handle", "current_device", "current_stream", "set_stream"]
_IDLE += ["get_sync_debug_mode", "set_sync_debug_mode"]


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], set(), []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._local_scalar_dense.default or torch.Tag.dynamic_output_shape in function.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}))
        self.before += [(each, each.clone()) for each in tensors(inputs) if storage(each) not in self.made]
        result = function(*arguments, **options or {})
        outputs = [each.detach() for each in tensors(result)]
        self.made |= {*map(storage, outputs)} - {*map(storage, tensors(inputs))}
        if torch.Tag.inplace_view not in function.tags and not function.is_view:
            self.calls.append((function, inputs, outputs))
        return result

    def undo(self):
        for tensor, values in reversed(self.before):
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)

    @torch.no_grad()
    def replay(self):
        Recording.replays += 1
        for function, (arguments, options), outputs in self.calls:
            for old, new in zip(outputs, tensors(function(*arguments, **options)), strict=True):
                if storage(old) != storage(new):
                    old.copy_(new)


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


@contextmanager
def recording(graph, **_):
    """As on a GPU, nothing has been computed or drawn afterwards."""
    try:
        with torch.random.fork_rng([]), graph:
            yield
    finally:
        graph.undo()


def imitate(monkeypatch):
    """Replace calls into CUDA and the compiler. Of the engine, only its idea of which device is a GPU changes."""
    monkeypatch.setattr(capture, "DEVICES", ("cpu",))
    monkeypatch.setattr(calling, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", recording)
    for name in _IDLE:
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    monkeypatch.setattr(capture, "has_room", lambda _: True)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
    monkeypatch.setattr(capture, "_release_generator", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(Recording, "replays", 0)
