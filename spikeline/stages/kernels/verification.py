"""Runs a GPU kernel only if it agrees with its reference implementation in torch. It has never run on a GPU.

A kernel is compared on its first call in a process, and on every call during a self-test. The comparison uses the
call's own arguments, so it covers the dtypes and constants that a network really has.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# Relative to the expected value's magnitude plus the mean magnitude. bfloat16 rounds by up to 4e-3.
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 2e-2, torch.float32: 1e-3}
# In a binary result, a neuron whose potential is within rounding error of the threshold may flip.
MAX_FLIPPED_SPIKE_FRACTION = 1e-5


@dataclass(frozen=True)
class KernelPolicy:
    """How the current thread uses GPU kernels."""

    disabled: Collection[str] = ()  # names of kernels that a stage replaces with plain torch
    self_test: bool = False  # compare every call with the reference
    reference_only: bool = False  # use no GPU kernel


current_policy = ContextVar("policy", default=KernelPolicy())  # noqa: B039, since it is frozen
kernel_failures: dict[str, str] = {}  # the name of each kernel that is disabled in this process, and the cause
_verified_kernels: set[str] = set()
# If two threads compiled one kernel, the slower would unload the faster's binary, which a CUDA graph may reference.
_launch_lock = threading.Lock()


@contextmanager
def override_policy(**changes: Any) -> Iterator[None]:
    """Change fields of the current thread's `KernelPolicy` inside a `with` block."""
    token = current_policy.set(replace(current_policy.get(), **changes))
    try:
        yield
    finally:
        current_policy.reset(token)


def run_verified(kernel: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Any:
    """Return `kernel(*arguments)`, or `reference(*arguments)` if the kernel is disabled, raises or disagrees.

    Args:
        kernel: The GPU kernel. It is identified by the name of `reference`.
        reference: The implementation in plain torch. Both return a tensor or a tuple of tensors, and neither
            modifies an argument.
        arguments: Positional arguments of both functions.
    """
    name, policy = reference.__name__, current_policy.get()
    if policy.reference_only or name in kernel_failures or name in policy.disabled:
        return reference(*arguments)
    try:
        with _launch_lock:
            actual = kernel(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure: str | None = summarize_error(error)
    else:
        if name in _verified_kernels and not policy.self_test:
            return actual
        with override_policy(reference_only=True):  # in float32, as the kernels compute
            failure = find_mismatch(actual, reference(*map(_upcast_to_float32, arguments)))
    if failure is None:
        _verified_kernels.add(name)
        return actual
    result = reference(*arguments)  # if this raises too, the arguments are invalid and the kernel stays enabled
    kernel_failures[name] = failure
    log_fallback(name, failure)
    return result


def find_mismatch(actual: Tensor | tuple[Tensor, ...], expected: Tensor | tuple[Tensor, ...]) -> str | None:
    """Describe how `actual` differs from `expected` by more than rounding, or return None. Synchronizes the GPU."""
    if isinstance(expected, tuple):
        return next(filter(None, map(find_mismatch, actual, expected)), None)
    assert isinstance(actual, Tensor)
    if actual.shape != expected.shape:
        return f"the result has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    tolerance, expected = TOLERANCES.get(actual.dtype, 0.0), expected.float()
    magnitude = float(expected.abs().nanmean().nan_to_num())
    is_close = torch.isclose(actual.float(), expected, tolerance, tolerance * magnitude, equal_nan=True)
    mismatch_count = int(is_close.logical_not_().count_nonzero())
    if not mismatch_count:
        return None
    if mismatch_count <= MAX_FLIPPED_SPIKE_FRACTION * is_close.numel() and bool(((actual == 0) | (actual == 1)).all()):
        return None
    return f"the result differs from plain torch by up to {float((actual - expected).abs().max()):.3g}"


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]:.200}"


def describe_fallbacks(failures: Mapping[str, str]) -> str:
    """Return one line for `failures`, which maps the names of kernels to the causes of their failures."""
    names_by_cause: dict[str, list[str]] = {}
    for name, cause in failures.items():
        names_by_cause.setdefault(cause, []).append(name)
    groups = (f"{', '.join(names)} ({cause})" for cause, names in names_by_cause.items())
    return f"using plain torch, which is slower, in place of {'; '.join(groups)}"


def log_fallback(name: str, cause: str) -> None:
    """Log a failure that occurs outside a self-test. The worker reports a self-test's failures together."""
    if not current_policy.get().self_test:
        logging.getLogger("spikeline").warning(describe_fallbacks({name: cause}))


def _upcast_to_float32(argument: Any) -> Any:
    return argument.float() if isinstance(argument, Tensor) and argument.is_floating_point() else argument
