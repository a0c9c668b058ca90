"""The `spikeline doctor` command."""

from __future__ import annotations

import spikeline
from spikeline.cli import options


def execute_command(device: options.Device = "auto") -> None:
    """Print what a bug report needs: versions, cores, memory, GPUs, the self-test's result and a speed."""
    spikeline.doctor(device, log=lambda line: print(line, flush=True))
