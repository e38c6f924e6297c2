"""Runs the engine on a CPU as it runs on CUDA, with traced FX graphs in the place of CUDA graphs.

Like a CUDA graph, a trace replays operations on the tensors that it saw, and runs none of the Python again.
"""

from dataclasses import replace
from functools import cache

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rlhf.inference import arena, device_profile


class TracedGraphs:
    traces = ()

    def __call__(self, function, refuses_host_reads):
        trace = make_fx(function)()  # it raises at `.item()`, and at a branch on a tensor
        if any("lift_fresh" in str(node.target) for node in trace.graph.nodes):
            raise RuntimeError("a copy from the host")
        TracedGraphs.traces.append(trace)
        return trace


def kernels(trace):
    """The operations of a trace that are no views, which is what a GPU launches."""
    operations = (node.target for node in trace.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return [operation for operation in operations if not operation.is_view and "_unsafe_view" not in str(operation)]


def as_on_cuda(monkeypatch, keeps_addresses=True):
    """Returns the list to which each trace is added."""
    monkeypatch.setattr(device_profile, "CPU", replace(device_profile.CUDA, graphs=TracedGraphs))
    monkeypatch.setattr(TracedGraphs, "traces", [])
    if keeps_addresses:  # as CUDA's allocator does. The bytes 0xFF are NaN, in place of what the learner left there
        block = cache(lambda size: torch.empty(size, dtype=torch.uint8))
        monkeypatch.setattr(arena, "allocate", lambda size, device: block(size).fill_(0xFF))
    return TracedGraphs.traces
