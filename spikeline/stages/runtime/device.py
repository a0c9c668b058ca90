"""Settings that depend on the machine: device, precision and thread count."""

from __future__ import annotations

import logging

import torch

from spikeline.stages.runtime import gpu_devices, threads
from spikeline.stages.runtime.allocator import configure_allocator


def resolve_device(device: str) -> str:
    """Resolve "auto" to "cuda" if there is a usable GPU, and else to "cpu", logging any unusable GPU.

    Raises:
        ResourceError: `device` is "cuda", and no GPU is usable.
    """
    if device not in ("auto", "cuda"):
        return device
    problem = "" if gpu_devices.count_usable_gpus() else gpu_devices.describe_unusable_gpus()
    if not problem and torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        raise gpu_devices.make_cuda_unavailable_error(problem)
    if problem:
        logging.getLogger("spikeline").warning(f"{problem}; running on the CPU")
    return "cpu"


def has_native_bfloat16(device: str) -> bool:
    """Return whether `device` computes bfloat16 in hardware. GPUs before compute capability 8.0 emulate it."""
    if device != "cpu":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def get_fastest_precision(device: str) -> str:
    """Return the name of the dtype in which networks run fastest on `device`."""
    if device != "cpu":
        return "float16"
    return "bfloat16" if has_native_bfloat16(device) else "float32"


def configure_process() -> None:
    """Apply this process's thread count to torch, and configure the allocator."""
    torch.set_num_threads(threads.get_thread_count())
    configure_allocator()
