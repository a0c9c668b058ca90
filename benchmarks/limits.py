"""Hardware bounds of this machine, and the speed of an unoptimized reference forward pass."""

import os
import shutil
import subprocess
import sys
import time

CONVOLUTION_SCRIPT = """
import time, torch, torch.nn.functional as F
from spikeline.stages.runtime.device import get_fastest_precision, configure_process
configure_process()
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = getattr(torch, get_fastest_precision(device))
options = {"dtype": dtype, "device": device, "memory_format": torch.channels_last}
batch = 64 if device == "cuda" else 1
x, weight = torch.randn(batch, 64, 128, 200).to(**options), torch.randn(64, 64, 3, 3).to(**options)
times = []
for _ in range(30):
    start_time = time.perf_counter()
    F.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
    times.append(time.perf_counter() - start_time)
print(2 * x.numel() * 64 * 9 / min(times) / 1e9)
"""

REFERENCE_SCRIPT = """
import sys, time, torch
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from run_ssmt import SSMT, load_file, read_dat, reconstruct
device = "cuda" if torch.cuda.is_available() else "cpu"
model = SSMT()
model.load_state_dict(load_file(Path(sys.argv[1], "ssmt.safetensors")))
model, spikes = model.to(device).eval(), read_dat(Path(sys.argv[2]))[:201].to(device)
reconstruct(model, spikes[:61])
start_time = time.perf_counter()
images = reconstruct(model, spikes)["image"].cpu()
print(20 * len(images) / (time.perf_counter() - start_time))
"""


def measure_convolution_gflops():
    """Return the best rate of a direct 3x3 convolution, in GFLOP/s."""
    return _run_script(CONVOLUTION_SCRIPT)


def measure_reference_rate(directory, clip):
    """Return the read-outs per second of the reference implementation in `directory`."""
    return _run_script(REFERENCE_SCRIPT, directory, clip)


def measure_copy_rate(file):
    """Return the bytes per second of copying `file`. It includes an fsync, as a commit does."""
    copy_path = file.with_suffix(".copy")
    start_time = time.perf_counter()
    shutil.copyfile(file, copy_path)
    with copy_path.open("rb") as stream:
        os.fsync(stream.fileno())
    seconds = time.perf_counter() - start_time
    copy_path.unlink()
    return file.stat().st_size / seconds


def _run_script(script, *arguments):
    """Return the number that `script` prints. A subprocess keeps its caches and settings out of this process."""
    return float(subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]))


def measure_command_seconds(command):
    start_time = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time
