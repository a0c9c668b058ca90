"""Passes a stateful stage's state from one task to the next, inside a worker."""

from __future__ import annotations

from concurrent.futures import Future

from spikeline.pipeline.planning.tasks import StateOrigin, StateSpec, TaskCancelledError
from spikeline.stages.base import State


class StateExchange:
    """A state is keyed by its chunk boundary, so the order in which tasks arrive cannot change a result."""

    def __init__(self) -> None:
        self._futures: dict[tuple[str, str, int], Future[State]] = {}

    def load(self, stage_name: str, spec: StateSpec) -> State:
        """Return the state at the input boundary of `spec`, waiting for the previous task if it produces that."""
        if spec.origin is StateOrigin.EMPTY:
            return {}
        if spec.origin is StateOrigin.CHECKPOINT:
            state = spec.checkpoints.load(spec.input_boundary)
        else:
            key = (spec.pass_id, stage_name, spec.input_boundary)
            try:
                state = self._futures.setdefault(key, Future()).result()
            finally:
                del self._futures[key]
        # A copy, since the previous task may still be saving it, and a stage may modify it in place.
        return {name: value.copy() for name, value in state.items()}

    def publish(self, stage_name: str, spec: StateSpec, state: State | None) -> None:
        """Give `state` to the next task. None means that this task failed, and cancels that one."""
        if spec.output_boundary is not None and spec.has_next_task:
            future = self._futures.setdefault((spec.pass_id, stage_name, spec.output_boundary), Future())
            if state is None:
                future.set_exception(TaskCancelledError(f"an earlier chunk of {stage_name!r} failed"))
            else:
                future.set_result(state)
