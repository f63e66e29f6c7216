"""Everything that we take from torch without its promise: private names, and the wording of its errors.

A test names any that has gone. Where a public call does the same, it is the fallback: it checks and regroups its
arguments each time, which on a small model costs more than the arithmetic.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")


def local_tensor(sharded: Any) -> Tensor:
    """The public `to_local` goes through autograd, and may return a new view each time."""
    own: Tensor = sharded._local_tensor
    return own


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def chunk_cat(tensors: list[Tensor], out: Tensor) -> None:
    """Cut each tensor into padded runs of rows, one for each row of `out`, as FSDP2 lays them out."""
    torch._chunk_cat([tensor.contiguous() for tensor in tensors], 0, len(out), out=out)


def start_fsdp(module: Any) -> None:
    """FSDP2 takes the first module that is called for the root, and an objective may call only a part of the model."""
    module._get_fsdp_state()._lazy_init()


def sharded_parameters(module: Any) -> list[Tensor]:
    """Return the parameters that this FSDP2 module gathers, in the order in which they travel."""
    return [each.sharded_param for each in _fsdp_parameters(module)]


def gathered_parameters(module: Any) -> list[Tensor]:
    return [each.unsharded_param for each in _fsdp_parameters(module)]


def _fsdp_parameters(module: Any) -> list[Any]:
    group = module._get_fsdp_state()._fsdp_param_group
    return [] if group is None else list(group.fsdp_params)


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
