"""Records a training step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

import gc
import warnings
from collections.abc import Callable

import torch

from cfx_dist.data.loader import Batch
from cfx_dist.errors import UserError, first_line
from cfx_dist.methods.base import Tensors

WARM_UP_STEPS = 3  # in which cuDNN chooses kernels, the compiler runs, and the optimiser makes its state

Step = Callable[[Batch], Tensors]


class StepGraph:
    """Runs a step eagerly at first, and then replays its graph. A step that waits for the GPU stays eager.

    Every call must bring the same step and a batch of the same size. A replay overwrites the previous results.
    """

    def __init__(self) -> None:
        self.stream, self.calls, self.synchronises = torch.cuda.Stream(), 0, False
        self.recorded: tuple[torch.cuda.CUDAGraph, Batch, Tensors] | None = None

    def __call__(self, step: Step, batch: Batch) -> Tensors:
        self.calls += 1
        if self.calls <= WARM_UP_STEPS:
            return self._warm_up(step, batch)
        if self.synchronises:
            return step(batch)
        graph, inputs, results = self.recorded = self.recorded or self._record(step, batch)
        for name, tensor in vars(batch).items():
            getattr(inputs, name).copy_(tensor)
        graph.replay()
        return results

    def _warm_up(self, step: Step, batch: Batch) -> Tensors:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            results = step(batch) if self.calls < WARM_UP_STEPS else self._watched(step, batch)
        torch.cuda.synchronize()
        return results

    def _watched(self, step: Step, batch: Batch) -> Tensors:
        """A recording that fails cannot be undone, so what would break it is looked for beforehand."""
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                results = step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.synchronises = any("called a synchronizing" in str(warning.message) for warning in seen or ())
        return results

    def _record(self, step: Step, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, Tensors]:
        graph, inputs = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in vars(batch).values()))
        gc.collect()  # Freeing an earlier graph in mid-recording would end this one.
        try:
            # DALI's threads go on decoding meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                return graph, inputs, step(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(
                f"A training step could not be recorded as a CUDA graph: {first_line(error)} Omit compile=true."
            ) from None
