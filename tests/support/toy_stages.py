"""Cheap stages whose results show any lost, repeated or reordered chunk."""

import os
import random
import time
from pathlib import Path

import numpy as np

from spikeline import IMAGE, INTERVALS, SPIKES, ClipStage, Stage, stage, table
from spikeline.stages.data.frames import Frames

PRIME = 65521
CALL_LOG_VARIABLE = "TOY_STAGE_LOG"  # a file, to which each call adds its stage and read-outs


def compute_reference_chain(codes, backward=False):
    """Return the output of `Chain` for the stored codes of a whole recording."""
    state_value, results = 0, []
    for image in codes[:: -1 if backward else 1].astype(np.int64):
        state_value = (state_value * 31 + image) % PRIME
        results.append(state_value)
    return np.stack(results)[:: -1 if backward else 1]


def log_call(name, readouts):
    if CALL_LOG_VARIABLE in os.environ:
        with Path(os.environ[CALL_LOG_VARIABLE]).open("a") as file:
            file.write(f"{name} {readouts[0]} {readouts[-1]}\n")


class Chain(Stage):
    """Every image depends on every earlier one, and on their order."""

    inputs = {"image": IMAGE}
    output = IMAGE
    stateful = True

    backward: bool = False
    delay: float = 0.0

    def runs_backward(self):
        return self.backward

    def run(self, readouts, image, state):
        log_call("chain", readouts)
        time.sleep(random.random() * self.delay)
        if readouts[0] <= int(os.environ.get("TOY_FAIL_AT", -1)) <= readouts[-1]:
            raise RuntimeError("asked to fail")
        order, results = -1 if self.backward else 1, []
        for codes in image.stored()[::order]:
            state["memory"] = (state.get("memory", 0) * 31 + codes.astype(np.int64)) % PRIME
            results.append(state["memory"])
        return Frames(readouts, np.stack(results[::order]).astype(np.uint16), IMAGE)


@stage(inputs={"image": IMAGE}, output=IMAGE)
def delay_frames(readouts, image, delay: float = 0.0):
    log_call("delay_frames", readouts)
    time.sleep(random.random() * delay)
    return image


@stage(inputs={"image": IMAGE}, output=IMAGE, context={"image": (60, 40)})
def take_neighbor_maxima(readouts, image):
    return np.stack([image.between(n - 60, n + 40).numpy().max(0) for n in readouts])


@stage(inputs={"first": IMAGE, "second": IMAGE}, output=IMAGE)
def larger(first, second):
    return np.maximum(first.numpy(), second.numpy())


@stage(inputs={"image": IMAGE}, output={"dark": IMAGE, "peaks": table("y", "x", max_rows=3)})
def split_outputs(image):
    values = image.numpy()
    return {"dark": 1 - values, "peaks": [np.argwhere(frame == frame.max())[:3] for frame in values]}


@stage(inputs={"image": IMAGE}, output=table("process", "node", "gpu", "on_gpu"), uses_gpu=True)
def report_worker(readouts, image, device):
    import ray

    time.sleep(0.05)
    node = int(ray.get_runtime_context().get_node_id()[:8], 16)
    return [[os.getpid(), node, int((ray.get_gpu_ids() or [-1])[0]), device == "cuda"] for _ in readouts]


@stage(inputs={"image": IMAGE}, output=IMAGE)
def kill_worker_on_white(image):
    if image.numpy().min() == 1:
        os.kill(os.getpid(), 9)
    return image


class DeviceDependentStage(ClipStage):
    """Chooses a parameter from the environment, as a network chooses its precision from the hardware."""

    inputs = {"spikes": SPIKES}
    output = IMAGE

    level: float | None = None

    def setup(self, device):
        self._level = self.level or float(os.environ["TOY_LEVEL"])
        return {"level": self._level}

    def run(self, readouts, spikes):
        return np.full((len(readouts), *spikes.shape), self._level)


def build_graph(save, *, stage_resources=None, **stages):
    """Return `decode`, `tfp` and the `stages`, each (type, inputs, parameters), with their `stage_resources`."""
    entries = {"spikes": {"type": "decode"}, "tfp": {"type": "tfp", "inputs": {"spikes": "spikes"}}}
    for name, (kind, inputs, *params) in stages.items():
        entries[name] = {
            "type": kind if kind in ("tfi", "interval", "bin", "crop") else f"{__file__}:{kind}",
            "inputs": {"image": inputs} if isinstance(inputs, str) else inputs,
            "params": dict(*params),
        }
    if "tfp" not in [*save, *(edge for entry in entries.values() for edge in entry.get("inputs", {}).values())]:
        del entries["tfp"]
    for name, resources in (stage_resources or {}).items():
        entries[name]["resources"] = resources
    return {"stages": entries, "save": save}


class KeepAlternateSpikes(Stage):
    """Keeps every second spike of each pixel."""

    inputs = {"spikes": SPIKES}
    output = SPIKES
    stateful = True

    def run(self, readouts, spikes, state):
        counts = state.get("count", 0) + spikes.numpy().cumsum(0, dtype=np.int64)
        state["count"] = counts[-1]
        return spikes.numpy() * (counts % 2)


class BackwardMinimum(ClipStage):
    """The running minimum of the rate, from the end."""

    inputs = {"intervals": INTERVALS}
    output = IMAGE
    stateful = True

    def runs_backward(self):
        return True

    def run(self, readouts, intervals, state):
        rates = np.minimum(np.minimum.accumulate(1 / intervals.at(readouts).numpy()[::-1]), state.get("least", 1))
        state["least"] = rates[-1]
        return rates[::-1]


@stage(inputs={"spikes": SPIKES}, output=table("readout", "spikes"), clips=True)
def count_clip_spikes(readouts, spikes):
    return [[2**24 + 1 + n, spikes.clips(range(n, n + 1)).numpy().sum()] for n in readouts]


@stage(inputs={"rows": table("readout", "spikes")}, output=table("readout", "spikes"))
def copy_table(rows):
    return rows.numpy()
