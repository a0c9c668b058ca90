"""A GPU emulated on the CPU, with faults that tests can inject.

The networks run on the device "cpu:0", which takes the code paths of a GPU. The driver library, the Triton kernels
and the CUDA graphs are replaced; device selection, the self-test, the memory plan and the worker are the real ones.
"""

from functools import partial

import torch

from spikeline.pipeline.execution import gpu_memory
from spikeline.stages.kernels import dispatch, verification
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.runtime import cuda_graphs, gpu_devices


def capture_on_cpu(function):
    """Emulate `capture_cuda_graph`. The replay reads and writes only the tensors that it was captured with."""
    results = function()
    for result in results:
        result.fill_(torch.nan)  # a capture computes nothing

    def replay():
        for result, value in zip(results, function(), strict=True):
            result.copy_(value)

    return replay, results


class EmulatedGpu:
    """Patches the GPU interfaces, and acts as the driver library. Tests inject faults by setting its attributes."""

    def __init__(self, monkeypatch):
        self.models = [("Emulated H100", (9, 0))]
        self.driver_version, self.init_status = 13_020, 0
        self.free_bytes = 80e9
        self.kernel_faults = {}  # maps a kernel name to a function that corrupts the correct result, or raises
        self.capture = capture_on_cpu
        self.launched_kernels = set()
        self._active = False
        original_setup = NetworkStage.setup

        def setup_on_cpu(stage, device):
            self._active = device == "cuda"
            return original_setup(stage, "cpu:0" if self._active else device)

        def run_verified(_, reference, *arguments):
            return verification.run_verified(partial(self._launch_kernel, reference), reference, *arguments)

        monkeypatch.setattr(NetworkStage, "setup", setup_on_cpu)
        monkeypatch.setattr(dispatch, "is_on_gpu", lambda _: self._active)
        monkeypatch.setattr(dispatch, "run_verified", run_verified)
        monkeypatch.setattr(cuda_graphs, "capture_cuda_graph", lambda function: self.capture(function))
        monkeypatch.setattr(gpu_memory, "measure_free_bytes", lambda _: self.free_bytes)
        monkeypatch.setattr(gpu_devices, "_load_driver", lambda: self)
        monkeypatch.setattr(gpu_devices, "list_gpus", gpu_devices.list_gpus.__wrapped__)
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: self.driver_version >= 13_000)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])
        self.restart_process()

    def restart_process(self):
        """Reset the kernel state that a new process would not have."""
        verification.kernel_failures.clear()
        verification._verified_kernels.clear()
        self.launched_kernels.clear()

    def _launch_kernel(self, reference, *arguments):
        self.launched_kernels.add(reference.__name__)
        with verification.override_policy(reference_only=True):
            result = reference(*arguments)
        return self.kernel_faults.get(reference.__name__, lambda correct: correct)(result)

    # The driver's API.

    def cuInit(self, flags):
        return self.init_status

    def cuDriverGetVersion(self, result):
        result[0] = self.driver_version

    def cuDeviceGetCount(self, result):
        result[0] = len(self.models)

    def cuDeviceGet(self, result, index):
        result[0] = index

    def cuDeviceGetName(self, result, size, index):
        result.value = self.models[index][0].encode()

    def cuDeviceGetAttribute(self, result, attribute, index):
        result[0] = self.models[index][1][attribute - 75]
