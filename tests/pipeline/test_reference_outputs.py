"""Every shipped graph reproduces its stored outputs on a small simulated recording.

A deliberate change of results needs a higher `version` on the stage, and a new reference:
`python -m tests.pipeline.test_reference_outputs`.
"""

from pathlib import Path

import numpy as np
import pytest

import spikeline
from spikeline.pipeline.graph.loader import list_built_in_graphs
from spikeline.pipeline.graph.validation import load_graph

REFERENCE_FILE = Path(__file__).with_name("reference_outputs.npz")
EXACT_GRAPHS = ("tfp", "tfi")  # the others use floating point, whose rounding depends on the CPU
MEAN_TOLERANCES = {"image": 2e-5, "flow": 2e-3, "saliency": 1e-2, "table": 1e-2}


def compute_outputs(graph_name, spikes):
    return spikeline.compute(graph_name, spikes, layout="thw", precision="float32", device="cpu", executor="local")


def get_versions(graph_name):
    return [node.stage.version for node in load_graph(graph_name).nodes.values()]


@pytest.mark.parametrize("graph_name", list_built_in_graphs())
def test_graph_reproduces_its_reference(graph_name):
    with np.load(REFERENCE_FILE) as reference:
        assert get_versions(graph_name) == list(reference[f"{graph_name}/versions"])
        for name, output in compute_outputs(graph_name, reference["spikes"]).items():
            tolerance = 0 if graph_name in EXACT_GRAPHS else MEAN_TOLERANCES[output.attrs["kind"]]
            expected = reference[f"{graph_name}/{name}"]
            np.testing.assert_array_equal(np.isnan(output.values), np.isnan(expected))
            assert np.nan_to_num(np.abs(output.values - expected)).mean() <= tolerance, name


def write_reference():
    with np.load(REFERENCE_FILE) as reference:
        arrays = {"spikes": reference["spikes"]}
    for graph_name in list_built_in_graphs():
        arrays[f"{graph_name}/versions"] = get_versions(graph_name)
        arrays |= {
            f"{graph_name}/{name}": output for name, output in compute_outputs(graph_name, arrays["spikes"]).items()
        }
    np.savez_compressed(REFERENCE_FILE, **arrays)


if __name__ == "__main__":
    write_reference()
