"""`spikeline.train`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from spikeline.api.validation import DEVICES, check_choice, check_positive_integer
from spikeline.learning.training import launch
from spikeline.learning.training.config import load_config


def train(
    config: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    validation: str | os.PathLike[str] | None = None,
    start_from: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str = "auto",
    processes: int = 1,
    threads: int | None = None,
    stop: int | None = None,
    log: Callable[[str], None] = lambda line: print(line, flush=True),
) -> dict[str, Path]:
    """Train or fine-tune networks. If `out` holds an unfinished run of the same config, resume that run.

    This sets torch's random seed and thread count in the calling process.

    Args:
        config: The name of a built-in config, such as "ssmt-fine-tune", or a YAML file.
        out: The directory for the weights, the checkpoint and the logs.
        data: Photographs to build scenes from, or recordings with their ground truth.
        validation: Validation data of the same form. By default, a part of `data` is held out.
        start_from: One or several directories of weights, such as an earlier `out`.
        set: Values by dotted key, which override those of the config, such as {"optimiser.rate": 1e-4}.
        device: "auto", "cpu" or "cuda".
        processes: The number of processes, one for each GPU. Each takes a whole batch. They are spawned, so above 1
            a script needs an `if __name__ == "__main__":` guard.
        threads: The total number of threads. By default, one for each core.
        stop: The step to pause after.
        log: Called with each line of progress. With several processes, the lines are printed instead.

    Returns:
        The weights file of each trained network, by name, for the `weights` parameter of its stage.
    """
    check_choice("device", device, DEVICES)
    for parameter, value in (("processes", processes), ("threads", threads), ("stop", stop)):
        if value is not None:
            check_positive_integer(parameter, value)
    weight_directories = [start_from] if isinstance(start_from, str | os.PathLike) else start_from or ()
    return launch.train(
        load_config(os.fspath(config), set or {}),
        Path(os.path.expanduser(out)),
        data=None if data is None else os.fspath(data),
        validation=None if validation is None else os.fspath(validation),
        start_from=[Path(os.path.expanduser(directory)) for directory in weight_directories],
        device=device,
        processes=processes,
        thread_count=threads,
        stop=stop,
        log=log,
    )
