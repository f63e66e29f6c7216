"""Has the CPU take the engine's paths for a GPU. A graph is a recording of operators, replayed on the same memory."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samplewise.engine.cuda import capture, update
from samplewise.objective import calling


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
def capturing(pool):
    """As on a GPU, nothing has been computed or drawn afterwards."""
    graph = Recording()
    try:
        with torch.random.fork_rng([]), graph:
            yield graph
    except RuntimeError as error:
        raise capture.CannotCapture(f"it reads values on the host ({error})") from error
    finally:
        graph.undo()


def slope(weight, divisor, total):
    divisor = torch.as_tensor(divisor).to(total.dtype)
    return torch.where(divisor != 0, weight / divisor, 0).expand_as(total)


def imitate(monkeypatch):
    monkeypatch.setattr(update, "DEVICES", ("cpu",))
    monkeypatch.setattr(capture, "capturing", capturing)
    monkeypatch.setattr(capture, "new_pool", object)
    monkeypatch.setattr(calling, "_slope", slope)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(Recording, "replays", 0)
