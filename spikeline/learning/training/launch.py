"""Validates a training run, and starts its processes."""

from __future__ import annotations

import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessRaisedException, spawn

from spikeline.core.compile_cache import configure_triton_cache
from spikeline.errors import ConfigError, InputError, ResourceError, SpikelineError
from spikeline.learning.training.config import TrainingConfig
from spikeline.learning.training.run_directory import CONFIG_FILE_NAME, LOCK_FILE_NAME, RunDirectory
from spikeline.learning.training.task import Task, TrainingSetup, find_task
from spikeline.learning.training.trainer import Trainer
from spikeline.learning.training.winograd_training import enable_winograd_training
from spikeline.parameters import format_parameter
from spikeline.stages.runtime import device as runtime_device
from spikeline.stages.runtime import gpu_devices, threads
from spikeline.storage.filesystem.atomic_write import open_atomic
from spikeline.storage.filesystem.location import Location
from spikeline.storage.filesystem.locks import FileLock

print_line = partial(print, flush=True)
ERROR_FILE_NAME = "error.pickle"  # in the rendezvous directory


def train(
    config: TrainingConfig,
    out: Path,
    *,
    data: str | Path | None = None,
    validation: str | Path | None = None,
    start_from: Sequence[Path] = (),
    device: str = "auto",
    processes: int = 1,
    thread_count: int | None = None,
    stop: int | None = None,
    log: Callable[[str], None] = print_line,
) -> dict[str, Path]:
    """Start a training run in `out`, or resume the run that is there.

    Args:
        config: The task, networks and schedule.
        out: The run directory.
        data: The training data, in a layout that the task reads.
        validation: The validation data. By default, part of `data` is held out.
        start_from: Directories of `NETWORK.safetensors`. For each network, the last match is used.
        device: "auto", "cpu" or "cuda".
        processes: The number of data-parallel processes. Each takes a whole batch, and on CUDA its own GPU.
        thread_count: The total number of threads; by default, one per core.
        stop: The step after which to pause; by default, the last one.
        log: Receives progress lines. With several processes, they are printed instead.

    Returns:
        The weights file of each trained network, by name.
    """
    device = runtime_device.resolve_device(device)
    if device == "cuda" and processes > (gpu_count := gpu_devices.count_usable_gpus() or torch.cuda.device_count()):
        raise ResourceError(f"{format_parameter('processes', processes)} needs as many GPUs, and there are {gpu_count}")
    for directory in start_from:
        if not any((directory / f"{name}.safetensors").is_file() for name in config.networks):
            raise InputError(
                f"{format_parameter('start_from', str(directory))} is not a directory with weights for "
                f"{', '.join(config.networks)}"
            )
    use_bfloat16 = config.precision == "bfloat16" or (
        config.precision == "auto" and runtime_device.has_native_bfloat16(device)
    )
    data_location, validation_location = (
        None if path is None else Location.from_path(path) for path in (data, validation)
    )
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    setup = TrainingSetup(data_location, validation_location, tuple(start_from), device, dtype, processes=processes)
    run_directory, stop = RunDirectory(out), min(stop or config.steps, config.steps)
    threads_per_process = max(1, (thread_count or threads.get_thread_count()) // processes)
    # Also built when there are several processes, so that errors are raised before any process starts.
    task = _build_task(config, setup, threads_per_process)
    recipe = config.model_dump(mode="json") | {
        "data": data_location and data_location.name,
        "files": {
            "data": run_directory.hash_dataset_listing(data_location),
            "validation": run_directory.hash_dataset_listing(validation_location),
        },
        "start_from": [directory.resolve().name for directory in start_from],
        "frozen": task.frozen_weight_hashes,
        "processes": processes,
    }
    run_directory.check_resumable(recipe)
    lock = FileLock(Location.from_path(out / LOCK_FILE_NAME), Location.from_path(out))
    try:
        run_directory.write_json(CONFIG_FILE_NAME, recipe)
        if processes == 1:
            Trainer(task, run_directory, log).run(stop)
        else:
            _spawn_workers(config, setup, threads_per_process, run_directory, stop)
    finally:
        lock.release()
    return {name: out / f"{name}.safetensors" for name in task.get_trained_network_names()}


def _build_task(config: TrainingConfig, setup: TrainingSetup, thread_count: int) -> Task:
    threads.set_thread_count(thread_count)
    runtime_device.configure_process()
    if setup.device == "cuda" and config.launch == "compiled":
        configure_triton_cache()
    torch.manual_seed(config.seed)
    task = find_task(config.task)(config, setup)
    if not task.get_trained_network_names():
        raise ConfigError("the config trains no network")
    if setup.device == "cpu" and setup.dtype == torch.float32:
        enable_winograd_training(task)
    return task.to(setup.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _spawn_workers(
    config: TrainingConfig, setup: TrainingSetup, thread_count: int, run_directory: RunDirectory, stop: int
) -> None:
    """Train in `setup.processes` processes, and raise any `SpikelineError` of theirs in this process."""
    with tempfile.TemporaryDirectory() as rendezvous_directory:
        try:
            spawn(
                _run_worker,
                (config, setup, thread_count, run_directory, stop, Path(rendezvous_directory)),
                setup.processes,
            )
        except ProcessRaisedException:
            if (error_file := Path(rendezvous_directory, ERROR_FILE_NAME)).exists():
                raise pickle.loads(error_file.read_bytes()) from None  # written by a worker, in a private directory
            raise


def _run_worker(
    rank: int,
    config: TrainingConfig,
    setup: TrainingSetup,
    thread_count: int,
    run_directory: RunDirectory,
    stop: int,
    rendezvous_directory: Path,
) -> None:
    # All processes are on one machine, so they rendezvous through a file and listen only on its loopback interface.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if setup.device == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.get_default_backend_for_device(setup.device)
    dist.init_process_group(backend, (rendezvous_directory / "group").as_uri(), rank=rank, world_size=setup.processes)
    try:
        Trainer(_build_task(config, replace(setup, rank=rank), thread_count), run_directory, print_line).run(stop)
    except SpikelineError as error:
        with open_atomic(rendezvous_directory / ERROR_FILE_NAME) as file:
            pickle.dump(error, file)
        raise
    finally:
        dist.destroy_process_group()
