"""Check and time the CUDA path on a machine with a GPU, in under eight minutes.

python benchmarks/gpu_check.py DATA_DIRECTORY OUTPUT_DIRECTORY [PART...] [--peer PYTHON] [--rehearse]

DATA_DIRECTORY holds real/car.dat, and reds/ with recordings and their ground-truth images. OUTPUT_DIRECTORY gets
report.md and profile.txt. Each part runs in its own process with a timeout, so a crash or hang affects no other part.
The exit status is 1 if any part failed. --rehearse runs every part on the CPU, on little data and with no timeout.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import FRAME_BYTES, build_command, print_table, time_call, write_repeated_clip

import spikeline
from spikeline.pipeline.graph.loader import list_built_in_graphs

REPOSITORY = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 470
# Timeouts in seconds, in execution order. TOTAL_SECONDS can shorten the last ones.
PART_TIMEOUTS = {"doctor": 120, "agreement": 90, "tests": 150, "profile": 60, "precision": 60, "peer": 60, "rates": 200}
# Read-outs that each graph is timed on: a few seconds of work, and at least eight chunks.
READOUT_COUNTS = {"reconstruct": 61_440, "full": 30_720, "flow": 61_440, "saliency": 61_440}
READOUT_COUNTS |= {"reconstruct-two-way": 20_480, "tfp": 61_440, "tfi": 61_440, "tfstp": 20_480, "maf": 5_120}
READOUT_COUNTS |= {"reconstruct-fast": 20_480, "flow-network": 61_440, "track": 5_120}
UNTIMED_GRAPHS = {"saliency-accurate"}  # it downloads its backbone
MIN_IMAGE_PSNR, MAX_FLOW_ERROR, MAX_SALIENCY_ERROR = 55, 0.05, 0.05  # against the CPU in float32; dB, pixels, 0 to 1
MAX_PSNR_LOSS = 0.05  # dB, of float16 against float32 on REDS


class GpuCheck:
    """Each `run_PART` method prints its results as Markdown, and raises if a check fails."""

    def __init__(self, arguments, scratch_directory):
        self.arguments, self.scratch_directory = arguments, scratch_directory
        self.device = "cpu" if arguments.rehearse else "cuda"
        self.recording = arguments.data_directory / "real/car.dat"

    def run_doctor(self):
        """Run `spikeline doctor` twice, since the first self-test compiles the kernels."""
        for _ in range(1 if self.arguments.rehearse else 2):
            subprocess.run(build_command("doctor", "--device", self.device), check=True)

    def run_tests(self):
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
        # Only these files are imported: others need libraries that a GPU machine may lack.
        files = [file for file in REPOSITORY.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()]
        subprocess.run([*command, *sorted(files)], cwd=REPOSITORY, check=True)

    def run_agreement(self):
        """Compare `full` on a real recording with the CPU in float32."""

        def run_full(name, device, precision):
            store = self.scratch_directory / f"{name}.zarr"
            options = ["--device", device, "--precision", precision, *(["--stop", 61] * self.arguments.rehearse)]
            subprocess.run(build_command("run", "full", self.recording, "--out", store, *options), check=True)
            outputs = spikeline.open_run(store)[self.recording.stem]
            return {name: outputs[name].values.astype(np.float64) for name in ("image", "flow", "saliency")}

        expected, errors = run_full("reference", "cpu", "float32"), {}
        for precision in ("auto", "float32"):
            actual = run_full(precision, self.device, precision)
            difference = {name: actual[name] - expected[name] for name in expected}
            psnr = -10 * np.log10(np.mean(difference["image"] ** 2) + 1e-20)
            errors[precision] = psnr, np.abs(difference["flow"]).mean(), np.abs(difference["saliency"]).mean()
        rows = [
            {"precision": name, "image PSNR": psnr, "flow error": f"{flow:.4f}", "saliency error": f"{saliency:.4f}"}
            for name, (psnr, flow, saliency) in errors.items()
        ]
        print_table(f"full on {self.recording.name}, on {self.device} against the CPU", rows)
        for psnr, flow, saliency in errors.values():
            assert psnr > MIN_IMAGE_PSNR
            assert flow < MAX_FLOW_ERROR
            assert saliency < MAX_SALIENCY_ERROR

    def run_precision(self):
        """Score `reconstruct` on the REDS clips in float16 and in float32."""
        from spikeline.api.evaluate import evaluate

        reds_directory = self.arguments.data_directory / "reds"
        graph = "tfp" if self.arguments.rehearse else "reconstruct"  # a CPU emulates float16, very slowly
        scores = {}
        for precision in ("float32", "float16"):
            settings = {f"{name}.precision": precision for name in ("initial", "flow", "image")}
            evaluation = evaluate(
                [graph],
                reds_directory,
                set=settings if graph == "reconstruct" else None,
                device=self.device,
                executor="local",
            )
            print(precision, evaluation, sep="\n")
            scores[precision] = evaluation.rows[0].overall_means.get_means()["psnr"]
        print_table("REDS", [{"precision": name, "PSNR": f"{score:.3f}"} for name, score in scores.items()])
        assert scores["float32"] - scores["float16"] < MAX_PSNR_LOSS

    def run_rates(self):
        """Time every built-in graph with the local executor and then on Ray."""
        assert READOUT_COUNTS.keys() | UNTIMED_GRAPHS == set(list_built_in_graphs()), "a built-in graph is not listed"
        print("\n| graph | executor | images/s | total seconds | stage seconds |\n|---|---|---|---|---|")
        for executor in ("local", "ray"):
            for graph in ["tfp"] if self.arguments.rehearse and executor == "ray" else READOUT_COUNTS:
                timing = self.time_graph(graph, executor)
                stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in timing.stage_seconds.items())
                print(
                    f"| {graph} | {executor} | {timing.steady_state_rate / 20:,.1f} | {timing.seconds:.1f} | {stages} |"
                )

    def run_profile(self):
        """Profile the kernels of `reconstruct`, on a second run to exclude compilation."""
        from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

        self.time_graph("reconstruct", "local", 10_240)
        on_gpu = self.device == "cuda"
        activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
        # By default, only the calling thread's CPU operators are recorded. GPU kernels are recorded from every thread.
        config = None if on_gpu else _ExperimentalConfig(profile_all_threads=True)
        with profile(activities=[activity], experimental_config=config) as profiler:
            self.time_graph("reconstruct", "local", 5_161)
        sort_key = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        table = profiler.key_averages().table(sort_by=sort_key, row_limit=80, max_name_column_width=120)
        (self.arguments.output_directory / "profile.txt").write_text(table)
        assert table, "the profiler recorded nothing"
        print("\n".join(table.splitlines()[-3:]))

    def run_peer(self):
        """Time Spike-Zoo's networks on the same machine."""
        if not self.arguments.peer:
            print("not run: give --peer")
            return
        output = subprocess.check_output([self.arguments.peer, Path(__file__).with_name("peer.py"), self.recording])
        seconds = json.loads(output.splitlines()[-1])  # per read-out
        print_table("Spike-Zoo", [{"peer": name, "images/s": 1 / value / 20} for name, value in seconds.items()])

    def time_graph(self, graph, executor, readout_count=None):
        readout_count, options = readout_count or READOUT_COUNTS[graph], {"size": "400x250"}
        if self.arguments.rehearse:
            readout_count, options = 121, {"size": "40x25", "chunk": 40}
        frame_bytes = FRAME_BYTES // 100 if self.arguments.rehearse else FRAME_BYTES
        file = self.scratch_directory / f"repeated-{readout_count}.dat"
        if not file.exists():
            write_repeated_clip(self.recording, file, readout_count * frame_bytes)
        store = self.scratch_directory / "timed.zarr"
        return time_call(graph, file, store, device=self.device, executor=executor, insist=True, **options)


def run_part_process(part, timeout, report):
    """Run one part in a new process, copy its output to `report`, and return its outcome."""
    command = [sys.executable, "-u", __file__, *sys.argv[1:], "--child", part]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            outcome = "FAILED" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED: timeout"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the part's own process group
        output.seek(0)
        text = f"\n## {part}\n\n{output.read()}"
    for stream in (sys.stdout, report):
        print(text, file=stream, flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PART_TIMEOUTS)}; by default, all")
    parser.add_argument("--peer", help="the Python of an environment that has Spike-Zoo")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PART_TIMEOUTS.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if arguments.child:
        with tempfile.TemporaryDirectory() as directory:
            getattr(GpuCheck(arguments, Path(directory)), f"run_{arguments.child}")()
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    deadline, rows = time.monotonic() + TOTAL_SECONDS, []
    with (arguments.output_directory / "report.md").open("w") as report:
        for part in arguments.parts or PART_TIMEOUTS:
            start_time = time.monotonic()
            timeout = None if arguments.rehearse else min(PART_TIMEOUTS[part], deadline - start_time)
            outcome = run_part_process(part, timeout, report)
            rows.append({"part": part, "outcome": outcome, "seconds": time.monotonic() - start_time})
        for stream in (sys.stdout, report):
            with contextlib.redirect_stdout(stream):
                print_table("Summary", rows)
    sys.exit(any(row["outcome"] != "passed" for row in rows))


if __name__ == "__main__":
    main()
