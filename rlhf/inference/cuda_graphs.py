"""A CUDA graph records a function's kernels once, and launches them all again in one call.

A replay runs no Python, and reads and writes the addresses that were recorded. So the function must have static shapes,
never read a tensor on the host, and find its inputs and weights where they were.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Protocol, TypeVar

import torch

Outputs = TypeVar("Outputs")


class Capture(Protocol):
    def __call__(self, function: Callable[[], Outputs], refuses_host_reads: bool) -> Callable[[], Outputs]:
        """Returns the replay, whose outputs hold until the next replay of any graph. `function` may be run once."""


class CudaGraphs:
    """A set of graphs that share the memory of their temporaries. Drop it together with them."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], Outputs], refuses_host_reads: bool) -> Callable[[], Outputs]:
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        # A warm-up lets the libraries compile kernels and allocate workspaces, which they cannot do in a capture.
        with torch.cuda.stream(stream), _refusing_host_reads() if refuses_host_reads else nullcontext():
            function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # In this mode, environments and rewards may launch kernels from their own threads in the meantime.
        capture = torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local")
        with _without_garbage_collection(), capture:
            outputs = function()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """There is only one, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device_index)


@contextmanager
def _refusing_host_reads() -> Iterator[None]:
    """A capture that fails can leave CUDA unusable, so a model that would break one must fail before it.

    This mode holds for every thread, so it is only for the first capture of a model and its hooks.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection might destroy an earlier run's graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
