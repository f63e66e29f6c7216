"""Capturing one CUDA graph, in a way that leaves the GPU usable if it fails."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from samplewise import torch_private

DEVICES = ("cuda",)


class CannotCapture(Exception):
    """Says why, and names the cure."""


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


def has_room(device: torch.device) -> bool:
    """A graph keeps a pass's memory for itself, and a larger pass may still come."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) > 4 * torch.cuda.max_memory_allocated(device)


@contextmanager
def capturing(pool: Any) -> Iterator[Any]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with (
            _without_garbage_collection(),
            torch_private.own_blas_work_space(),
            torch_private.capturing_old_nodes(),
            # A loader may use CUDA in another thread meanwhile.
            torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),
            _refusing_to_wait(),
        ):
            yield graph
    except RuntimeError as error:
        # The first error is the one that explains.
        with suppress(RuntimeError):
            torch_private.stop_allocating_to(pool)
        with suppress(RuntimeError):
            _release_generator()
        if isinstance(error, torch.OutOfMemoryError) or isinstance(error.__context__, torch.OutOfMemoryError):
            raise CannotCapture("the graph does not fit the GPU's memory; give a smaller micro-batch") from error
        raise CannotCapture(
            f"it seems to read values on the host ({str(error.__context__ or error).splitlines()[0]}), as .item() and "
            "indexing by a mask do; use sw.mean(values, mask=...)"
        ) from error
    finally:
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying an earlier trainer's graph would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Have torch raise before CUDA does. Once CUDA has invalidated a capture, torch never frees that graph's memory."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def _release_generator() -> None:
    """In torch 2.11 and older, a failed capture blocks the GPU's generator until another one ends well.

    Giving the generator a new state instead would cut it off from the graphs already captured.
    """
    graph, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        scratch.zero_()  # torch warns of an empty graph
        graph.capture_end()
