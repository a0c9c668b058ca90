"""The GPU memory plan, and the stages' estimates against the sizes of their tensors."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spikeline.pipeline.execution.gpu_memory import MIN_NETWORK_BYTES, GpuMemoryPlan, plan_gpu_memory
from spikeline.pipeline.planning.tasks import ChunkShape
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.runtime.gpu_devices import UnusableGpuError
from tests.support.network_stages import NETWORK_STAGES

SMALL_FRAMES, LARGE_FRAMES = ChunkShape(400 * 250, 128, 4649), ChunkShape(1000 * 1000, 32, 2729)


def plan_full_graph(shapes, free_bytes):
    return plan_gpu_memory([stage() for stage in NETWORK_STAGES.values()], shapes, free_bytes)


def test_batches_shrink_with_the_free_memory():
    plans = [plan_full_graph([SMALL_FRAMES], free_bytes) for free_bytes in (79e9, 5e9, 3.3e9, 1.5e9)]
    assert (plans[0], plans[-1]) == (GpuMemoryPlan(16, overlap=True), GpuMemoryPlan(1, overlap=False))
    assert plans[0].batch_size > plans[1].batch_size > plans[2].batch_size


def test_a_4_gb_card_holds_the_largest_frames_of_a_run_and_a_2_gb_card_does_not():
    assert plan_full_graph([SMALL_FRAMES, LARGE_FRAMES], 3.3e9) == GpuMemoryPlan(1, False)
    with pytest.raises(UnusableGpuError, match="needs about"):
        plan_full_graph([SMALL_FRAMES, LARGE_FRAMES], 1.5e9)


class PeakMemory(TorchDispatchMode):
    """Tracks the total size of the live meta tensors."""

    def __init__(self):
        super().__init__()
        self.live_bytes, self.peak_bytes = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta):
            if id(storage) not in self.live_bytes:
                self.live_bytes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live_bytes.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self.live_bytes.values()))
        return result


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "float16") for name in NETWORK_STAGES), ("initial", "float32")]
)
def test_a_stages_estimate_bounds_its_tensors_at_1000x1000_in_plain_torch(name, precision, monkeypatch):
    monkeypatch.setattr(Frames, "quantise", lambda readouts, values, kind: Frames(readouts, values, kind))
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda mask: mask.new_zeros(10_000, 2, dtype=torch.int64))
    stage = NETWORK_STAGES[name](precision=precision, batch_size=1)
    stage.setup("meta")
    stage._inference_runner = lambda work: torch.inference_mode()(work)()  # the dispatch mode is thread-local
    spikes, readouts = Spikes(range(141), np.zeros((141, 1000, 125), np.uint8), 1000), range(60, 81, 20)
    blocks = {"spikes": spikes, "intervals": Intervals(spikes.readouts, spikes)}
    for port, kind in stage.inputs.items():
        shape = (2, 1000, 1000, 2) if kind.components else (2, 1000, 1000)
        blocks.setdefault(port, Frames(readouts, np.zeros(shape, kind.dtype), kind))
    inputs = {port: blocks[port] for port in stage.inputs} | ({"state": {}} if stage.stateful else {})
    with PeakMemory() as memory:
        stage.run(readouts, **inputs)
    estimate = max(stage.estimate_gpu_bytes(1000 * 1000, 1), MIN_NETWORK_BYTES)
    assert estimate / 4 < memory.peak_bytes < estimate
