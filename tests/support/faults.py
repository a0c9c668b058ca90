"""Schedules the kills of `fault_injection/sitecustomize.py`, and builds the commands that they interrupt."""

import json
import os
import sys
from pathlib import Path

import yaml

from spikeline.storage.store import layout

KILL_COUNT = int(os.environ.get("KILLS", "0"))  # of a soak test; 0 runs a few of each kind
CLUSTER_KILL_COUNT = KILL_COUNT // 5
HOOK_DIRECTORY = Path(__file__).with_name("fault_injection")

STATE_PATTERN, RECORD_PATTERN = r"/state/.*/\d+$", r"/clip/\w+/zarr\.json"
PART_PATTERN, SHARD_PATTERN = r"/c\.\d+\.0", r"/\d+\.0\.0$"
SMALL_SHARDS = {"MAX_UNMERGED_PARTS": 4, "SHARD_READOUTS": 180}  # three parts of `CHUNK_READOUTS` in a shard
CHUNK_READOUTS = 60

# Commits are not batched, so that a short run has many.
_DRIVER_SOURCE = """
from spikeline.cli.main import main
from spikeline.pipeline.execution import scheduler
from spikeline.storage.store import layout

vars(layout).update({layout_constants})
scheduler.MAX_COMMITS_PER_SECOND = 10**9
print(flush=True)
main()
"""


def get_hook_environment(fault_file):
    """Return the variables with which a Python process obeys `fault_file`."""
    paths = filter(None, [str(HOOK_DIRECTORY), os.environ.get("PYTHONPATH")])
    return {"FAULT_FILE": str(fault_file), "PYTHONPATH": os.pathsep.join(paths)}


def schedule_fault(target_process, pattern, skip_count, node=None, operation="rename"):
    """Kill `target_process` before the `operation` on a file that matches `pattern`, after `skip_count` matches."""
    fault_file = Path(os.environ["FAULT_FILE"])
    fault = {
        "id": os.urandom(8).hex(),
        "target_process": target_process,
        "operation": operation,
        "pattern": pattern,
        "skip_count": skip_count,
        "node": node,
    }
    fault_file.with_suffix(".new").write_text(json.dumps(fault))
    fault_file.with_suffix(".new").replace(fault_file)
    return fault_file


def build_run_command(graph, clip, out, *options, has_shards):
    """Return a `spikeline run` command, which prints an empty line once its modules are imported."""
    assert SMALL_SHARDS.keys() <= vars(layout).keys()
    (graph_file := out.with_name("graph.yaml")).write_text(yaml.safe_dump(graph))
    source = _DRIVER_SOURCE.format(layout_constants=SMALL_SHARDS if has_shards else {})
    arguments = ["run", graph_file, clip, "--out", out, "--size", "28x18", "--chunk", str(CHUNK_READOUTS), *options]
    return [sys.executable, "-c", source, *arguments]
