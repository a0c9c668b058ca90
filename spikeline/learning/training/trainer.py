"""The training loop of one process. The CUDA path has never run on a GPU."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from spikeline.errors import ConfigError
from spikeline.learning.training.cuda_graph_step import CudaGraphStep, TrainStep
from spikeline.learning.training.optimizers import build_optimizers, get_learning_rate
from spikeline.learning.training.run_directory import RunDirectory
from spikeline.learning.training.task import Task

MAX_SKIPPED_STEPS = 20  # consecutive steps with a non-finite gradient


class Trainer:
    """Runs a task's steps, and writes its checkpoints and logs."""

    def __init__(self, task: Task, run_directory: RunDirectory, log: Callable[[str], None]) -> None:
        """Prepare `task`, and restore any checkpoint in `run_directory`. `log` receives progress lines."""
        self.task, self.config, self.run_directory, self.log = task, task.config, run_directory, log
        self.optimizers = build_optimizers(
            [weight for weight in task.parameters() if weight.requires_grad], self.config.optimiser
        )
        self.finished_steps = run_directory.load_checkpoint(task, self.optimizers)
        self.model = DistributedDataParallel(task, find_unused_parameters=True) if task.setup.processes > 1 else task
        self.skipped_steps = 0
        self._train_step: TrainStep = self._optimize_batch
        if self.config.launch != "plain" and task.setup.device == "cuda" and task.setup.processes == 1:
            torch.backends.cudnn.benchmark = True
            self._train_step = CudaGraphStep(self._optimize_batch)
            if self.config.launch == "compiled":
                task.compile_networks()

    def run(self, stop: int) -> None:
        """Train up to step `stop`, which may precede the end of the schedule, and then close the task."""
        with ExitStack() as stack:
            stack.callback(self.task.close)
            if self.task.setup.rank:
                while self.finished_steps < stop:
                    self._train_until_checkpoint(stop)
                return
            # A killed run may have logged steps after its last checkpoint. `purge_step` discards those.
            writer = SummaryWriter(str(self.run_directory.path / "tensorboard"), purge_step=self.finished_steps + 1)
            self._run_main_process(stop, stack.enter_context(writer))

    def _run_main_process(self, stop: int, writer: SummaryWriter) -> None:
        config = self.config
        if self.finished_steps:
            self.log(f"resuming after step {self.finished_steps}")
        elif config.validate_every:
            self._run_validation(writer)
        while self.finished_steps < stop:
            first_step, start_time = self.finished_steps + 1, time.monotonic()
            metrics = self._train_until_checkpoint(stop)
            seconds_per_step = (time.monotonic() - start_time) / (self.finished_steps + 1 - first_step)
            for name, values in metrics.items():
                for step, value in enumerate(values, first_step):
                    writer.add_scalar(f"training/{name}", value, step)
            means = "  ".join(f"{name} {np.mean(values):.4g}" for name, values in metrics.items())
            self.log(f"step {self.finished_steps}/{config.steps}  {means}  {seconds_per_step:.3g} s a step")
            if self._is_due(config.validate_every, config.steps):
                self._run_validation(writer)

    def _is_due(self, interval: int, last_step: int) -> bool:
        return interval > 0 and (self.finished_steps % interval == 0 or self.finished_steps == last_step)

    def _train_until_checkpoint(self, stop: int) -> dict[str, list[float]]:
        """Train up to the next save or validation, save a checkpoint, and return each step's metrics.

        Metrics are copied to the host only at the end, to avoid a GPU synchronization per step.
        """
        config, step_metrics = self.config, [self._run_step()]
        while not (self._is_due(config.save_every, stop) or self._is_due(config.validate_every, stop)):
            step_metrics.append(self._run_step())
        metrics = {name: torch.stack([scalars[name] for scalars in step_metrics]).tolist() for name in step_metrics[0]}
        for is_finite in metrics.pop("finite"):
            self.skipped_steps = 0 if is_finite else self.skipped_steps + 1
            if self.skipped_steps > MAX_SKIPPED_STEPS:
                raise ConfigError(
                    f"training diverged by step {self.finished_steps}; start again with a lower optimiser.rate"
                )
        self._save_checkpoint()
        return metrics

    def _run_step(self) -> dict[str, Tensor]:
        seed_sequence = np.random.SeedSequence([self.config.seed, self.task.setup.rank, self.finished_steps])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        rate = get_learning_rate(self.finished_steps, self.config.steps, self.config.optimiser)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(rate * group.get("lr_scale", 1))
        metrics = self._train_step(self.task.sample_batch(self.finished_steps))
        self.finished_steps += 1
        return metrics | {"rate": torch.tensor(rate)}

    def _optimize_batch(self, batch: Any) -> dict[str, Tensor]:
        task, previous_state = self.task, dict(self.task.recurrent_state)
        task.train()
        task.zero_grad()
        losses: dict[str, Tensor] = self.model(batch)
        losses["loss"].backward()
        for name, buffer in previous_state.items():  # in place, because a CUDA graph reads fixed addresses
            task.recurrent_state[name] = buffer.copy_(task.recurrent_state[name])
        modules = [*task.networks.values(), *(module for module in task.children() if module is not task.networks)]
        norms = []
        for module in modules:
            if weights := [weight for weight in module.parameters() if weight.grad is not None]:
                norms.append(_clip_gradients(weights, self.config.optimiser.clip or torch.inf))
        for optimizer in self.optimizers:
            optimizer.step()
        is_finite = torch.stack(norms).sum().isfinite()
        return {name: value.detach() for name, value in losses.items()} | {"finite": is_finite}

    def _save_checkpoint(self) -> None:
        setup = self.task.setup
        local_state = {name: value.cpu() for name, value in self.task.recurrent_state.items()}
        states: list[Any] = [local_state] * setup.processes
        if setup.processes > 1:
            dist.all_gather_object(states, local_state)
        if setup.rank == 0:
            self.run_directory.save_checkpoint(self.finished_steps, self.task, self.optimizers, states)

    def _run_validation(self, writer: SummaryWriter) -> None:
        self.task.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            scores = self.task.validate()
        for name, score in scores.items():
            writer.add_scalar(f"validation/{name}", score, self.finished_steps)
        self.run_directory.write_json("validation.json", {"step": self.finished_steps} | scores)
        summary = "  ".join(f"{name} {score:.3f}" for name, score in scores.items())
        self.log(f"validation at step {self.finished_steps}: {summary}")


def _clip_gradients(weights: list[nn.Parameter], max_norm: float) -> Tensor:
    """Clip the gradients of `weights` to `max_norm`, and return their original norm.

    If that norm is not finite, clipping makes every element zero or NaN, so all gradients end up zero.
    """
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
    for gradient in gradients:
        gradient.nan_to_num_(0, 0, 0)
    return norm
