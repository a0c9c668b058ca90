"""Compare spikeline's CPU kernels with ONNX Runtime and OpenVINO, on one thread, for one image of 400x250.

python benchmarks/runtimes.py

It needs onnx, onnxruntime and openvino on PYTHONPATH. They are not dependencies of spikeline:
uv pip install --target DIR onnx onnxruntime openvino
"""

# ruff: noqa: E402
import copy
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

# Both libraries send usage statistics by default. OpenVINO skips them if their package cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from measure import print_table
from onnxruntime import quantization

from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.fast import Fast
from spikeline.stages.learned.self_test import simulate_spikes
from spikeline.stages.networks.fast.blend_net import normalize_features
from spikeline.stages.networks.fast.features import compute_features
from spikeline.stages.networks.fast.rate_blocks import iterate_pyramids
from spikeline.stages.networks.settings import ClipSettings
from spikeline.stages.networks.ssmt.clip_net import ClipNet
from spikeline.stages.runtime.allocator import configure_allocator
from spikeline.stages.runtime.conv_fusion import fuse_convolutions

ROUND_COUNT = 5
IMAGE_READOUTS = range(60, 61)


class NetworkCall(torch.nn.Module):
    """A module whose `forward` is `function(network, *inputs)`, for the exporter."""

    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs):
        return self.function(self.network, *inputs)


class CalibrationInputs(quantization.CalibrationDataReader):
    """Calibrates int8 on the input that is timed, which is the best case for its error."""

    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def build_networks():
    """Return, by name, a module and its inputs. That of `fast` excludes the features, which need custom kernels.

    `ClipNet` has random weights, which do not affect its speed.
    """
    spikes = simulate_spikes(121, 256, 400)
    intervals = Intervals(spikes.readouts, spikes)
    with torch.inference_mode():
        features = compute_features(next(iterate_pyramids(intervals, IMAGE_READOUTS, "cpu")))
        fast_inputs = features.base, *normalize_features(features)
    clip = spikes.clips(IMAGE_READOUTS).tensor("cpu")[None], intervals.clips(IMAGE_READOUTS).rates("cpu")[None]
    return {
        "fast": (NetworkCall(Fast().load_network(), lambda network, *inputs: network.blend(*inputs)), fast_inputs),
        "ClipNet": (NetworkCall(ClipNet(ClipSettings()).eval(), lambda network, *inputs: network(*inputs)[0]), clip),
    }


def build_runners(module, inputs, directory):
    """Return, by the name of each runtime and precision, a function that returns the image as an array."""
    feed = {f"input{index}": tensor.contiguous().numpy() for index, tensor in enumerate(inputs)}
    files = {"float32": directory / "float32.onnx", "int8": directory / "int8.onnx"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        example = tuple(tensor.clone() for tensor in inputs)
        torch.onnx.export(module, example, files["float32"], input_names=list(feed), dynamo=False)
    model = onnx.load(files["float32"])
    for node in model.graph.node:  # the exporter keeps negative axes, which a Transpose does not allow
        if node.op_type == "Transpose":
            axes = node.attribute[0].ints
            axes[:] = [axis % len(axes) for axis in axes]
    onnx.save(model, files["float32"])
    quantization.quantize_static(
        files["float32"],
        files["int8"],
        CalibrationInputs(feed),
        op_types_to_quantize=["Conv", "Relu"],
        per_channel=True,
        reduce_range=True,  # without VNNI, 8-bit weights saturate the 16-bit sums
        activation_type=quantization.QuantType.QUInt8,
    )
    fused = fuse_convolutions(copy.deepcopy(module), torch.float32, "cpu")
    runners = {"spikeline, float32": torch.inference_mode()(lambda: fused(*inputs).numpy())}
    for precision, file in files.items():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        runners[f"ONNX Runtime, {precision}"] = lambda session=session: session.run(None, feed)[0]
        properties = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        compiled_model = openvino.Core().compile_model(file, "CPU", properties)
        runners[f"OpenVINO, {precision}"] = lambda model=compiled_model: model(feed)[0]
    return runners


def measure_runners(runners):
    """Return a table row for each runner, from interleaved calls. The first runner is the reference."""
    images = {name: run().copy() for name, run in runners.items()}
    seconds, is_repeatable = {name: [] for name in runners}, dict.fromkeys(runners, True)
    for _ in range(ROUND_COUNT):
        for name, run in runners.items():
            start_time = time.process_time()
            image = run()
            seconds[name].append(time.process_time() - start_time)
            is_repeatable[name] &= np.array_equal(image, images[name])
    reference = next(iter(images.values()))
    return [
        {
            "runtime": name,
            "CPU ms": 1e3 * statistics.median(seconds[name]),
            "RMS difference, spikes per read-out": f"{np.sqrt(np.mean((images[name] - reference) ** 2)):.1e}",
            "same bits in each call": is_repeatable[name],
        }
        for name in runners
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    configure_allocator()
    for network_name, (network_call, network_inputs) in build_networks().items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            rows = measure_runners(build_runners(network_call, network_inputs, Path(temporary_directory)))
        print_table(network_name, rows)
