"""A stand-in for CUDA graphs in Triton's interpreter.

Like the real ones it refuses whatever passes between host and device during a capture, and replays the same operations
on the same memory without running the Python between them.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from workers.kernels.gpu.graphs import StepGraphs

_HOST_CALLS = {"tolist", "numpy", "cpu", "tensor", "new_tensor", "as_tensor"}
_HOST_OPERATIONS = ("_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "unique", "bincount", "equal")


class _RefusingHostCalls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in _HOST_CALLS, f"{function.__name__} cannot be captured"
        return function(*args, **kwargs or {})


def _rerun_into(results, call):
    """Repeat an operation, and put its results into the tensors that it returned during the capture."""
    for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        old.copy_(new)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in str(operation) for name in _HOST_OPERATIONS), f"{operation} cannot be captured"
        if operation is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask cannot be captured"
        call = partial(operation, *args, **kwargs or {})
        results = call()
        if not operation.is_view:
            self._calls.append(partial(_rerun_into, results, call))
        return results

    @contextmanager
    def capture(self, **options):
        def recorded(*args, **kwargs):
            call = partial(launch, *args, **kwargs)
            self._calls.append(call)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                call()

        launch = InterpretedFunction.run
        with patch.object(InterpretedFunction, "run", recorded), _RefusingHostCalls(), self:
            yield

    def replay(self):
        for call in self._calls:
            call()


@contextmanager
def recorded_graphs():
    """An engine that starts meanwhile captures its graphs as it would on a GPU."""

    def start_and_capture(graphs, *arguments, **keywords):
        start(graphs, *arguments, **keywords)
        graphs._capture()

    start = StepGraphs.__init__
    with ExitStack() as patches:
        patches.enter_context(patch.object(StepGraphs, "__init__", start_and_capture))
        patches.enter_context(patch.multiple(torch.cuda, CUDAGraph=RecordedGraph, graph=RecordedGraph.capture))
        for name in ("graph_pool_handle", "Stream", "current_stream", "stream"):
            patches.enter_context(patch.object(torch.cuda, name))
        yield
