"""Everything that we take from torch without its promise: private names, and the wording of its errors.

A test names any that has gone. Where a public call does the same, it is the fallback: it checks and regroups its
arguments each time, which on a small model costs more than the arithmetic.
"""

import functools
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor


def _each(operation: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Return what a `_foreach` function does, as a loop."""

    def apply(tensors: Sequence[Tensor], *operands: Any, **options: Any) -> list[Any]:
        columns = [item if isinstance(item, list) else [item] * len(tensors) for item in operands]
        return [operation(*row, **options) for row in zip(tensors, *columns, strict=True)]

    return apply


@functools.cache
def foreach(name: str) -> Callable[..., Any]:
    """Return the `Tensor` method of this name as a function of lists of tensors."""
    return getattr(torch, f"_foreach_{name}", None) or _each(getattr(Tensor, name))


norms: Callable[..., Sequence[Tensor]] = foreach("norm")
multiply_, copy_, lerp_ = foreach("mul_"), foreach("copy_"), foreach("lerp_")


label: Callable[[str], Any] = getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)
"""Names a stage for `torch.profiler`. The public one costs microseconds even while nothing is profiled."""
never_compiled: Callable[[Any], Any] = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable
"""The public decorator imports the compiler, which takes seconds."""
set_grad_enabled: Callable[[bool], Any] = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)


@functools.cache
def fused_kernel(name: str) -> Any:
    """Return the kernel behind `torch.optim`'s `fused=True` for sgd, adam, adamw or adagrad, or None."""
    return getattr(torch, f"_fused_{name}_", None)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` through oneDNN, with no gradient. The public way there is a switch for the whole process."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return result


def onednn_packed(weight: Tensor, rows: int) -> Tensor:
    """Return a copy in the order in which `onednn_linear` reads it, for inputs of about that many rows."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether anything listens to the optimizer's `step`. If we cannot tell, it might."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _OPTIMIZER_MODULE["_global_optimizer_pre_hooks"]
            or _OPTIMIZER_MODULE["_global_optimizer_post_hooks"]
        )
    except (AttributeError, KeyError):
        return True


def note_step_for_scheduler(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler wraps `step` only to warn if it is stepped first. The fused path goes round that wrapper."""
    vars(optimizer)["_opt_called"] = True


def is_scheduler_wrapper(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


_OPTIMIZER_MODULE = torch.optim.Optimizer.__init__.__globals__


def member_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return live mappings of the module's own parameters and children."""
    return module._parameters, module._modules


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values()]


def has_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return a live mapping of the module's own buffers, which is faster to read than its attributes."""
    return module._buffers


def forget_loader_processes(loader: Any) -> None:
    """Keep a shallow copy of a `DataLoader` from sharing the original's persistent processes."""
    vars(loader).update(_iterator=None, persistent_workers=False)


def stop_watching_loader_parent() -> None:
    """In a `DataLoader`'s process: do not exit when the parent process does."""
    if watchdog := getattr(torch.utils.data._utils.worker, "ManagerWatchdog", None):
        watchdog.is_alive = lambda _: True


def group_timeout() -> timedelta | None:
    """Return the timeout of the default process group, which a new group does not inherit. None is torch's default."""
    group: Any = torch.distributed.group.WORLD
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None
    return timeout


@contextmanager
def capturing_old_nodes() -> Iterator[None]:
    """Have autograd nodes from before a CUDA capture, such as pruning keeps alive, join it. Older torch cannot."""
    switch = getattr(torch.autograd.graph, "set_override_stale_capture_stream", lambda _: None)
    switch(True)
    try:
        yield
    finally:
        switch(False)


@contextmanager
def own_blas_work_space() -> Iterator[None]:
    """Otherwise all graphs of a stream share cuBLAS's work space, and torch 2.13 frees it with the first to go."""
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    clear()
    try:
        yield
    finally:
        clear()


def stop_allocating_to(pool: Any) -> None:
    """Before torch 2.13, the allocator thinks that a failed capture goes on, and stops freeing some tensors."""
    getattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None)(torch.cuda.current_device(), pool)


def _collective(name: str, older_name: str) -> Any:
    return getattr(torch.distributed, name, None) or getattr(torch.distributed, older_name, None)


all_gather = _collective("all_gather_single", "all_gather_into_tensor")


def local_tensor(sharded: Any) -> Tensor:
    """The public `to_local` goes through autograd, and may return a new view each time."""
    own: Tensor = sharded._local_tensor
    return own


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def shares_storage(tensor: Tensor) -> bool:
    """Say whether another tensor lies in the same allocation. This one and the storage's own object make two."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return [*(tensor._backward_hooks or {}).values()]


def hooks_of(tensor: Tensor) -> dict[str, Any]:
    """Return the tables that the hooks' handles refer to, so that they can be moved and still be removed."""
    tables = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    return {name: table for name, table in tables.items() if table is not None}


def set_hooks(tensor: Tensor, tables: dict[str, Any]) -> None:
    for name, table in tables.items():
        setattr(tensor, name, table)


def edit_marks(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return something that changes when a tensor is written to, or is given other memory."""
    return [(each._version, getattr(each, "_local_tensor", each).untyped_storage()._cdata) for each in tensors]


def forget_recurrent_weights(layer: Any) -> None:
    """A recurrent layer lists its weights a second time. Its weak references would keep them from being swapped."""
    layer._flat_weights = [getattr(layer, name, None) for name in layer._flat_weights_names]
    layer._flat_weight_refs = [weakref.ref(_NO_WEIGHT)] * len(layer._flat_weights)  # so it lists them anew when called


_NO_WEIGHT = torch.nn.Module


def is_strided(placement: Any) -> bool:
    """Say whether FSDP2 has cut this axis after a later axis of the mesh had."""
    return hasattr(placement, "split_factor")


def start_fsdp(root: Any) -> None:
    """FSDP2 takes the first module that is called for the root, and an objective may call only a part of the model."""
    root._get_fsdp_state()._lazy_init()


def end_backward(root: Any) -> None:
    """Wait for FSDP2's streams, as it does after a backward pass. An idle worker has made none."""
    root._get_fsdp_state()._root_post_backward_final_callback()


class FsdpGroup:
    """The parameters that one FSDP2 module gathers. No public call reduces them without a backward pass."""

    def __init__(self, module: Any) -> None:
        self._group: Any = module._get_fsdp_state()._fsdp_param_group
        self.members = [] if self._group is None else self._group.fsdp_params

    def sharded_parameters(self) -> list[Tensor]:
        return [each.sharded_param for each in self.members]

    def gathered_parameters(self) -> list[Tensor]:
        return [each.unsharded_param for each in self.members]

    @property
    def device(self) -> torch.device:
        return torch.device(self._group.device)

    @property
    def data_mesh(self) -> Any:
        return self._group.mesh_info.mesh

    @property
    def reshards_after_forward(self) -> bool:
        return bool(self._group.post_forward_mesh_info == self._group.mesh_info)

    @property
    def reduces(self) -> bool:
        return bool(self._group.reduce_grads)

    @property
    def all_reduces(self) -> bool:
        return bool(self._group.all_reduce_grads)

    @property
    def is_gathered(self) -> bool:
        """Whether the weights are whole, or on their way."""
        return self._group.is_unsharded or self._group._all_gather_result is not None

    @property
    def is_computing(self) -> bool:
        return self._group._training_state.name in ("FORWARD", "PRE_BACKWARD")

    def narrow_only(self, parameters: Collection[Tensor]) -> None:
        """Apply the mixed-precision policy's `param_dtype` to these alone."""

        def keep_wide(member: Any, policy: Any) -> None:
            type(member).init_dtype_attrs(member, policy)
            member.param_dtype = member.param_dtype if member.sharded_param in parameters else None

        for member in self.members:
            member.init_dtype_attrs = functools.partial(keep_wide, member)

    def intercept(self, may_gather: Callable[[bool], bool], after_backward: Callable[[], None]) -> None:
        """Have these called before FSDP2's collectives. `may_gather` is told whether this one is a prefetch."""
        group, stock, prefetches = self._group, type(self._group), list[object]()

        @contextmanager
        def prefetching(state: object) -> Iterator[None]:
            prefetches.append(state)
            try:
                with stock.use_training_state(group, state):
                    yield
            finally:
                prefetches.pop()

        def unshard(async_op: bool = False) -> None:
            if not self.is_gathered and may_gather(bool(prefetches)):
                stock.unshard(group, async_op)

        def post_backward(*_: Any) -> None:
            after_backward()
            with self.setting(reduce_grads=False):
                stock.post_backward(group)

        group.unshard, group.post_backward = unshard, never_compiled(post_backward)
        group.use_training_state = prefetching

    def gather(self) -> None:
        with self.setting(_training_state=type(self._group._training_state).IDLE):
            type(self._group).unshard(self._group)
            self._group.wait_for_unshard()

    def release(self) -> None:
        if self._group is not None:
            self._group.wait_for_unshard()
            self._group._to_sharded()

    def reduce(self, *, releases: bool) -> None:
        with self.setting(reshard_after_backward=False, _training_state=self._group._training_state):
            if releases:
                self.release()
            type(self._group).post_backward(self._group)

    def wait_for_reduction(self) -> None:
        self._group._wait_for_post_backward()
        for member in self.members:
            if member.grad_offload_event is not None:
                member.grad_offload_event.synchronize()

    def communicating(self) -> AbstractContextManager[None]:
        return self.setting(reduce_grads=True, all_reduce_grads=True)

    def holds_gradients(self) -> list[bool]:
        return [m.unsharded_param.grad is not None or m.unsharded_accumulated_grad is not None for m in self.members]

    def drop_gradients(self) -> None:
        for member in self.members:
            member.unsharded_param.grad = member.unsharded_accumulated_grad = None

    def follow_trainable(self) -> None:
        """FSDP2 takes the type of its reduction from the parameters that are trainable when it starts."""
        self._group._init_mp_dtypes()
        for member in self.members:
            member.unsharded_param.requires_grad_(member.sharded_param.requires_grad)

    @contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        earlier = {name: getattr(self._group, name) for name in values}
        vars(self._group).update(values)
        try:
            yield
        finally:
            vars(self._group).update(earlier)


COMPILED_PREFIX = re.compile(r"(?<![^.])_orig_mod\.")
"""What `torch.compile` puts into the names of the module that it wraps."""


def is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod")


def parameter_reset(module: torch.nn.Module) -> Callable[[], object] | None:
    """Return the method that initialises the module. torch's attention layers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def uncoalesced_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values. The public methods insist on coalescing first."""
    return sparse._indices(), sparse._values()


def quantized_from(integers: Tensor, *quantization: Any) -> Tensor:
    """No public function takes the integers as they are."""
    if len(quantization) == 2:
        return torch._make_per_tensor_quantized_tensor(integers, *quantization)
    return torch._make_per_channel_quantized_tensor(integers, *quantization)


# torch raises a plain RuntimeError for each of these, so only the wording tells them apart.


def _says(*signs: str) -> Callable[[BaseException], bool]:
    return lambda error: any(sign in str(error).partition("\nException raised from")[0].lower() for sign in signs)


is_about_missing_weights = _says("mixed torch.tensor and dtensor", "storage of size 0", "data is not allocated")
is_about_missing_graph = _says("does not require grad")
is_about_layout = _says("view size is not compatible", "cannot view a tensor")
is_about_missing_kernel = _says("could not create a primitive descriptor")
is_about_determinism = _says("does not have a deterministic implementation")
is_timeout = _says("timed out")
is_lost_connection = _says("connection", "closed", "broken pipe")
