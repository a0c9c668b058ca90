"""Kills a process just before one of the store's atomic renames or removals. The product has no hook for this.

Python imports it in every process that has this directory on its path. The file named by FAULT_FILE holds the
target process, the operation, a pattern for its file, and how many matches to let pass.
"""

import json
import os
import re
import signal
import sys
import time

match_counts = {}


def intercept_operation(event, arguments):
    fault_file = os.environ["FAULT_FILE"] if event in ("os.rename", "os.remove") else None
    if not fault_file or str(arguments[0]) == fault_file:
        return
    is_rename = event == "os.rename"
    if is_rename != str(arguments[0]).endswith(".partial"):
        return
    try:
        with open(fault_file) as file:
            fault = json.load(file)
    except FileNotFoundError:
        return
    if event == f"os.{fault['operation']}" and re.search(fault["pattern"], str(arguments[is_rename])):
        # The target node is killed in one of its own writes, or else, if it was given few, in another node's.
        is_other_node = fault["node"] and fault["node"] != get_node_id()
        match_counts[fault["id"]] = match_counts.get(fault["id"], 0) + 1
        if match_counts[fault["id"]] > fault["skip_count"] + (20 if is_other_node else 0):
            try:
                os.unlink(fault_file)
            except FileNotFoundError:  # another process was first
                return
            if fault["target_process"] == "writer":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(2)  # the test sees that the fault file is gone, and kills the driver or the node


def get_node_id():
    import ray

    return ray.get_runtime_context().get_node_id()


if "FAULT_FILE" in os.environ:
    sys.addaudithook(intercept_operation)
