"""Time every graph from a .dat file to a committed store, and compare it with Spike-Zoo and the hardware bound.

python benchmarks/speed.py [PART...] [--peer PYTHON] [--reference DIR] [--repeats N] [--scale N] [--directory DIR]

It uses a GPU if there is one; give --scale 100 then, so that the networks' runs are long enough.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import exports
import limits
import numpy as np
import readers
from measure import (
    FRAME_BYTES,
    build_command,
    print_table,
    simulate_recording,
    time_call,
    time_command,
    write_repeated_clip,
)

import spikeline
from spikeline.api.run import INGEST_GRAPH
from spikeline.pipeline.graph.loader import list_built_in_graphs

# Read-outs in the long recording: several seconds of work on two cores. --scale multiplies those of the networks.
CLASSIC_READOUT_COUNTS = {"ingest": 80_000, "tfp": 80_000, "tfi": 80_000, "tfstp": 12_000, "maf": 7_720}
NETWORK_READOUT_COUNTS = {
    "flow": 5_160,
    "flow-network": 5_160,
    "saliency": 5_160,
    "reconstruct-fast": 7_720,
    "reconstruct": 1_320,
    "full": 1_320,
    "reconstruct-two-way": 680,
    "saliency-accurate": 680,
    "track": 2_600,
}
PEER_NETWORKS = {"reconstruct": "STIR", "reconstruct-fast": "base CNN"}  # the two fastest
GFLOP_PER_IMAGE = {"flow-network": 8}  # for an image at 400x250


class SpeedBenchmark:
    def __init__(self, directory, arguments):
        self.directory, self.store, self.arguments = directory, directory / "out.zarr", arguments
        self.clip = simulate_recording(directory / "clip.dat")
        self.short_recording = write_repeated_clip(self.clip, directory / "short.dat", 200 * FRAME_BYTES)
        readout_counts = CLASSIC_READOUT_COUNTS | {
            name: readout_count * arguments.scale for name, readout_count in NETWORK_READOUT_COUNTS.items()
        }
        assert readout_counts.keys() == {"ingest", *list_built_in_graphs()}, (
            "every built-in graph needs a read-out count"
        )
        self.readout_counts = {
            name: readout_count
            for name, readout_count in readout_counts.items()
            if name in (arguments.graphs or readout_counts)
        }
        for name in self.readout_counts:  # compile the kernels
            time_call(self.get_graph(name), self.short_recording, self.store, stop=81)

    def get_graph(self, name):
        return INGEST_GRAPH if name == "ingest" else name

    def build_arguments(self, name, *arguments):
        return ["ingest", *arguments] if name == "ingest" else ["run", name, *arguments]

    def get_long_recording(self, name):
        file = self.directory / f"long-{self.readout_counts[name]}.dat"
        return file if file.exists() else write_repeated_clip(self.clip, file, self.readout_counts[name] * FRAME_BYTES)

    def measure_steady_state(self):
        """Time long recordings with each executor, on one core, and through the Python API."""
        peer_rates = self.measure_peers()
        copy_rate = limits.measure_copy_rate(self.get_long_recording(next(iter(self.readout_counts))))
        gflops = limits.measure_convolution_gflops()
        rows, stage_milliseconds = [], {}
        for name, readout_count in self.readout_counts.items():
            modes = {"CLI, local": ("local", None), "CLI, Ray": ("ray", None), "CLI, one core": ("local", 1)}
            timings = {mode: [] for mode in modes}
            for _, (mode, (executor, core_count)) in itertools.product(range(self.arguments.repeats), modes.items()):
                arguments = self.build_arguments(name, self.get_long_recording(name), "--executor", executor)
                timings[mode].append(time_command(arguments, self.store, core_count))
            rates = {mode: [timing.steady_state_rate for timing in timings[mode]] for mode in modes}
            print(name, {mode: list(map(round, rates[mode])) for mode in modes}, file=sys.stderr)
            api_timing = time_call(self.get_graph(name), self.get_long_recording(name), self.store, executor="local")
            hardware_bound = None
            if name in GFLOP_PER_IMAGE:
                hardware_bound = 20 * gflops / GFLOP_PER_IMAGE[name]
            elif name in CLASSIC_READOUT_COUNTS:
                hardware_bound = readout_count * copy_rate / api_timing.stored_bytes
            peer_rate = peer_rates.get(name)
            rows.append(
                {"graph": name}
                | {mode: statistics.median(rates[mode]) for mode in modes}
                | {"Python API": api_timing.steady_state_rate, "Spike-Zoo": peer_rate, "hardware bound": hardware_bound}
                | {"peak MB": max(timing.peak_bytes for timing in timings["CLI, local"]) / 1e6}
            )
            stage_milliseconds[name] = {
                stage: 20e3 * seconds / readout_count for stage, seconds in api_timing.stage_seconds.items()
            }
        print_table(f"Read-outs/s (copying: {copy_rate / 1e6:.0f} MB/s; convolution: {gflops:.0f} GFLOP/s)", rows)
        summaries = {
            name: ", ".join(f"{stage} {ms:.2f}" for stage, ms in times.items())
            for name, times in stage_milliseconds.items()
        }
        print_table("Stages", [{"graph": name, "ms for 20 read-outs": text} for name, text in summaries.items()])
        if peer_rates:
            print_table("Peers", [{"peer": name, "read-outs/s": rate} for name, rate in peer_rates.items()])

    def measure_peers(self):
        rates = {}
        if self.arguments.peer:
            output = subprocess.check_output([self.arguments.peer, Path(__file__).with_name("peer.py"), self.clip])
            rates = {name: 1 / seconds for name, seconds in json.loads(output.splitlines()[-1]).items()}
            rates |= {graph: rates[network] for graph, network in PEER_NETWORKS.items()}
        if self.arguments.reference:
            rates["reference pass"] = limits.measure_reference_rate(self.arguments.reference, self.clip)
        return rates

    def measure_short_clips(self):
        """Time short recordings, where start-up dominates."""
        rows = [
            {
                "graph": name,
                "CLI": time_command(self.build_arguments(name, self.short_recording), self.store).seconds,
                "Python API, warm": time_call(self.get_graph(name), self.short_recording, self.store).seconds,
            }
            for name in self.readout_counts
        ]
        help_seconds = min(limits.measure_command_seconds(build_command("--help")) for _ in range(5))
        print_table(f"Total seconds for 200 read-outs (--help: {help_seconds:.2f})", rows)

    def measure_many_files(self):
        (input_directory := self.directory / "many").mkdir()
        for index in range(200):
            (input_directory / f"take-{index}.dat").hardlink_to(self.short_recording)
        rows = []
        for executor in ("local", "ray"):
            cli_timing = time_command(["run", "tfp", input_directory, "--each", "--executor", executor], self.store)
            api_timing = time_call("tfp", input_directory, self.store, join=False, executor=executor)
            rows.append({"executor": executor, "CLI": cli_timing.seconds, "Python API, warm": api_timing.seconds})
        print_table("Total seconds for tfp on 200 files of 200 read-outs", rows)

    def measure_large_frames(self):
        large_clip = simulate_recording(self.directory / "large-clip.dat", "1000x1000", 100)
        rows = []
        for name in [name for name in ("tfp", "tfi", "flow", "reconstruct") if name in self.readout_counts]:
            readout_count = max(181, self.readout_counts[name] // 10)
            file = write_repeated_clip(large_clip, self.directory / "large.dat", readout_count * 10 * FRAME_BYTES)
            large_timing = time_command(["run", name, file, "--executor", "local"], self.store)
            small_timing = time_command(["run", name, self.get_long_recording(name), "--executor", "local"], self.store)
            ratios = {
                "relative time": small_timing.steady_state_rate / large_timing.steady_state_rate / 10,
                "relative memory": large_timing.peak_bytes / small_timing.peak_bytes / 10,
            }
            rows.append(
                {"graph": name, "read-outs/s": large_timing.steady_state_rate, "peak MB": large_timing.peak_bytes / 1e6}
                | ratios
            )
        print_table("1000x1000 frames, and their cost per pixel relative to 400x250", rows)

    def measure_stage_overhead(self):
        """Time 20 identity stages, on frames so small that only the pipeline's overhead remains."""
        file, count = self.directory / "tiny.dat", 20
        np.random.default_rng(0).integers(0, 256, 8 * 20_000, np.uint8).tofile(file)
        seconds = []
        for stage_count in (0, count):
            names = ["image", *(f"idle{index}" for index in range(stage_count))]
            chain = {new: {"type": identity, "inputs": {"image": old}} for old, new in itertools.pairwise(names)}
            document = {"extends": "tfp", "stages": chain, "save": names[-1:]}
            seconds.append(time_call(document, file, self.store, size="8x8", chunk=40, executor="local").seconds)
        print_table("Overhead of an identity stage", [{"ms per chunk": 1e3 * (seconds[1] - seconds[0]) / count / 500}])

    def measure_readers_and_exports(self):
        print_table("Readers", readers.measure_readers())
        print_table("Exports", exports.measure_exports())


@spikeline.stage(inputs={"image": spikeline.IMAGE}, output=spikeline.IMAGE)
def identity(image):
    return image


if __name__ == "__main__":
    parts = {
        "steady": SpeedBenchmark.measure_steady_state,
        "short_clips": SpeedBenchmark.measure_short_clips,
        "many_files": SpeedBenchmark.measure_many_files,
        "large_frames": SpeedBenchmark.measure_large_frames,
        "idle_stage": SpeedBenchmark.measure_stage_overhead,
        "files": SpeedBenchmark.measure_readers_and_exports,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--graphs", type=lambda text: text.split(","), help="only these graphs, like tfp,maf")
    parser.add_argument("--peer", help="the Python of an environment that has Spike-Zoo")
    parser.add_argument(
        "--reference", help="a directory with the reference forward pass: run_ssmt.py and ssmt.safetensors"
    )
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each command, for the median")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--directory", help="the parent directory of the temporary files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        benchmark = SpeedBenchmark(Path(temporary_directory), arguments)
        for part in arguments.parts or parts:
            parts[part](benchmark)
