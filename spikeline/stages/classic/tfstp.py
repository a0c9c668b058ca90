"""Texture from short-term plasticity (Zheng et al. 2021)."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from spikeline.core.series import CLIP_STRIDE, IMAGE, INTERVALS, MAX_STORED_INTERVAL, Kind
from spikeline.stages.base import ClipStage, Context, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.kernels.cpu.interval_estimation import MAX_INTERVAL
from spikeline.stages.kernels.cpu.synapses import compute_steady_states, simulate_synapses
from spikeline.stages.runtime.threads import parallel_for

UNCLIPPED_INTERVAL_TABLE = np.arange(MAX_INTERVAL + 1, dtype=np.uint16)
NOT_FIRED = -(2**62)  # the last spike time of a pixel that has not fired yet
BATCH_LENGTH = 16  # images that are held as float32 at once


class TFSTP(ClipStage):
    """The constant firing rate that would produce the state of a model synapse at the end of the current interval."""

    inputs: ClassVar[dict[str, Kind]] = {"intervals": INTERVALS}
    output = IMAGE
    version = 2
    stateful = True
    seconds_per_pixel = 2e-8
    scratch_per_pixel = 72 + 8 * BATCH_LENGTH

    def context(self) -> dict[str, Context]:
        return {"intervals": (CLIP_STRIDE, 0)}

    def run(self, readouts: range, intervals: Intervals, state: State) -> Frames:
        (height, width), start_readout = intervals.shape, readouts[0] - CLIP_STRIDE
        shape = (height, 8 * intervals.spikes.packed.shape[2])
        if state:  # the keys are stored in checkpoints
            synapses, last_spike_times = np.array(state["synapses"], np.float32), np.asarray(state["fired"])
            ages = np.minimum(start_readout - last_spike_times, MAX_STORED_INTERVAL).astype(np.uint8)
            ages[last_spike_times == NOT_FIRED] = 0
        else:
            synapses, ages = np.zeros((*shape, 2), np.float32), np.zeros(shape, np.uint8)
            initial_lengths = intervals.at(range(start_readout, start_readout + 1)).numpy()[0]
            synapses[:, :width] = compute_steady_states().take(initial_lengths, 0)
        codes = np.empty((len(readouts), height, width), IMAGE.dtype)
        for start in range(0, len(readouts), BATCH_LENGTH):
            batch = readouts[start : start + BATCH_LENGTH]
            packed = np.ascontiguousarray(intervals.spikes.between(batch[0] - CLIP_STRIDE, batch[-1] - 1).packed)
            lengths = np.ascontiguousarray(intervals.at(batch).look_up(UNCLIPPED_INTERVAL_TABLE))
            rates = np.empty(lengths.shape, np.float32)
            parallel_for(simulate_synapses, height, packed, lengths, synapses, ages, rates)
            for index, image in enumerate(
                rates, start
            ):  # one at a time, so that the temporary arrays stay in the cache
                codes[index] = Frames.quantise(
                    readouts[index : index + 1], intervals.spikes.calibrated(image), IMAGE
                ).codes
        state.update(synapses=synapses, fired=np.where(ages, readouts[-1] - ages.astype(np.int64), NOT_FIRED))
        return Frames(readouts, codes, IMAGE)
