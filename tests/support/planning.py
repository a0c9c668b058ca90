"""Plans for the toy graphs, made without running them."""

from spikeline.pipeline.graph.validation import load_graph
from spikeline.pipeline.planning.placement import SHARED_POOL, NodeResources, Placement, WorkerSpec
from spikeline.pipeline.planning.recording_status import get_recording_statuses
from spikeline.pipeline.planning.run_plan import build_run_plan
from spikeline.pipeline.request import RunRequest
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.store.store import Store
from tests.support.recordings import FRAME_SIZE

NODE = NodeResources("local", cpu_count=1, gpu_count=0, memory_bytes=10**10)


def plan_run(graph, inputs, out, worker_count=1, **options):
    """Return the `RunPlan` for `worker_count` shared workers. `options` are attributes of `RunRequest`."""
    request = RunRequest(load_graph(graph), Store(Location.from_path(out)), ReaderOptions(size=FRAME_SIZE), **options)
    placement = Placement("local", (WorkerSpec(SHARED_POOL, NODE, 0, 1),) * worker_count, overhead_bytes=0)
    return build_run_plan(request, *get_recording_statuses(request, find_sources(inputs, join=None)), placement)
