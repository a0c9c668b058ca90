"""Selects the reference, CPU or CUDA implementation of a function, and prepares tensors for kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from spikeline.core.compile_cache import configure_triton_cache
from spikeline.stages.kernels.verification import run_verified

# Passed to every Triton launch. The default changes in Triton 3.10, and fused multiply-adds change rounding.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


def register_kernels[Function: Callable[..., Any]](
    cpu: Callable[..., Any] | None = None, gpu: str | None = None
) -> Callable[[Function], Function]:
    """Return a decorator that attaches kernels to a reference implementation in torch.

    Under `torch.inference_mode`, the kernel for the device of the first argument runs in place of the reference. A GPU
    kernel that raises or disagrees with the reference is disabled. Stores record it by the reference's name, in the
    parameter `disabled_kernels`, so a function with a GPU kernel must never be renamed.

    Args:
        cpu: The CPU kernel, with the signature of the reference.
        gpu: Name of the module in `kernels.cuda` that defines a function with the reference's name. It is imported
            on first use, because it needs Triton.
    """

    def decorate(reference: Function) -> Function:
        @wraps(reference)
        def dispatch(tensor: Tensor, *other_arguments: Any) -> Any:
            if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
                return reference(tensor, *other_arguments)
            if gpu and is_on_gpu(tensor):
                return run_verified(
                    partial(launch_kernel, gpu, reference.__name__), reference, tensor, *other_arguments
                )
            return (cpu if cpu and tensor.is_cpu else reference)(tensor, *other_arguments)

        return cast(Function, dispatch)

    return decorate


def is_on_gpu(x: Tensor) -> bool:
    """Return whether Triton kernels can run on `x`."""
    return x.is_cuda


def launch_kernel(module_name: str, function_name: str, *arguments: Any) -> Any:
    """Import `module_name` from `kernels.cuda`, and call its function `function_name` with `arguments`."""
    configure_triton_cache()
    return getattr(import_module(f"{__package__}.cuda.{module_name}"), function_name)(*arguments)


def to_nchw_array(x: Tensor) -> np.ndarray:
    """Return `x` as a contiguous float32 array. With a single array type, Numba compiles each kernel only once."""
    return x.float().contiguous().numpy()


def to_nhwc_array(x: Tensor) -> np.ndarray:
    """Return `x`, which is (batch, channel, y, x), as a contiguous float32 array (batch, y, x, channel)."""
    return to_nchw_array(x.permute(0, 2, 3, 1))


def check_shape(x: Tensor, *shape: int) -> None:
    """Raise ValueError unless `x` has `shape`. Call this before a kernel, since kernels do not check bounds."""
    if x.shape != shape:
        raise ValueError(f"expected a tensor of shape {shape}, got {tuple(x.shape)}")
