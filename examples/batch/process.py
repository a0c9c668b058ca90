"""Compute previews of every recording in a directory: process.py DIRECTORY STORE"""

import sys
from pathlib import Path

import spikeline

input_directory, store = sys.argv[1:]
try:
    spikeline.run(Path(__file__).with_name("graph.yaml"), input_directory, store, join=False)
except spikeline.RunFailedError as error:  # the other recordings are finished
    for name, message in error.report.failed.items():
        print(f"skipped {name}: {message}")
for name, outputs in spikeline.open_run(store).items():
    print(f"{name}: {float(outputs['preview'].mean()):.3f} spikes per read-out")
