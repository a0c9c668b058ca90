"""Runs the network stages chunk by chunk, with only the context and state that the stage interface guarantees."""

from functools import cache

import numpy as np

from spikeline.core.arrays import to_numpy
from spikeline.core.series import SPIKES, Series
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.invocation import invoke_stage
from spikeline.stages.learned.base import split_readouts
from spikeline.stages.learned.flow import Flow
from spikeline.stages.learned.initial import Initial
from spikeline.stages.learned.saliency import Saliency
from spikeline.stages.learned.transfer import Transfer

NETWORK_STAGES = {"initial": Initial, "flow": Flow, "image": Transfer, "saliency": Saliency}
RECONSTRUCTION_OUTPUTS = ("initial", "flow", "image")


@cache
def get_loaded_stage(name, precision="float32", device="cpu", weights_directory=None):
    stage_class = NETWORK_STAGES[name]
    weights_file = weights_directory and weights_directory / f"{stage_class.architecture.network}.safetensors"
    stage = stage_class(precision=precision, weights=weights_file)
    stage.setup(device)
    return stage


def make_read_only_copy(array):
    array = to_numpy(array).copy()
    array.flags.writeable = False
    return array


def pack_spikes(spikes, start=0):
    """Convert a bool array of shape (read-out, y, x) to `Spikes` whose first read-out is `start`."""
    packed = np.packbits(spikes, axis=2, bitorder="little")
    return Spikes(range(start, start + len(spikes)), make_read_only_copy(packed), spikes.shape[2])


def read_dat(path, start=0):
    """Read a 400x250 camera file from read-out `start`."""
    packed = np.fromfile(path, np.uint8).reshape(-1, 250, 50)[start:, ::-1]
    return Spikes(range(start, start + len(packed)), make_read_only_copy(packed), 400)


def make_moving_scene(length, height, width, speed=(0.1, -0.05)):
    """Return the spikes and the true rates of a texture that moves by `speed`, (x, y), in pixels per read-out."""
    rng = np.random.default_rng(0)
    t, y, x = np.ogrid[:length, :height, :width]
    x, y = x - speed[0] * t, y - speed[1] * t
    waves = [np.sin(u * x + v * y + phase) for u, v, phase in rng.uniform(-1, 1, (8, 3)) * (0.6, 0.6, 3)]
    rates = 0.3 + 0.25 * np.tanh(sum(waves) / 3)
    charge = rng.random((height, width)) + rates.cumsum(0)
    return pack_spikes(np.diff(charge.astype(int), axis=0, prepend=0) > 0), rates


def run_network_stages(
    spikes,
    names=tuple(NETWORK_STAGES),
    *,
    image_count=None,
    images_per_chunk=1000,
    precision="float32",
    device="cpu",
    weights_directory=None,
):
    """Return a float array for each output in `names`, computed in chunks of `images_per_chunk` images."""
    readouts = Series(SPIKES, spikes.readouts, *spikes.shape).clips().readouts[:image_count]
    edges = {"spikes": spikes, "intervals": Intervals(spikes.readouts, spikes)}
    for name in names:
        stage, chunks = get_loaded_stage(name, precision, device, weights_directory), []
        state = {} if stage.stateful else None
        for chunk in split_readouts(readouts, images_per_chunk):
            inputs = {}
            for port in stage.inputs:
                before, after = stage.context().get(port, (0, 0))
                inputs[port] = edges[port].between(chunk[0] - before, chunk[-1] + after)
            results, state = invoke_stage(stage, inputs, {"": Series(stage.output, chunk, *spikes.shape)}, state)
            state = state and {key: make_read_only_copy(value) for key, value in state.items()}
            chunks.append(results[""])
        edges[name] = Frames.join(chunks)
    return {name: edges[name].numpy() for name in names}


def compute_psnr(a, b):
    return -10 * np.log10(np.mean((a.astype(np.float64) - b) ** 2) + 1e-20)


def assert_outputs_close(actual, expected):
    """Assert that the outputs differ by no more than the rounding of different float32 kernels."""
    for name, values in actual.items():
        if name in ("initial", "image"):
            assert compute_psnr(values, expected[name]) > 60, name
        else:
            assert np.abs(values - expected[name]).mean() < 0.01, name
