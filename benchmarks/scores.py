"""Print every built-in graph's scores on REDS clips and on simulated scenes, as one Markdown table for each metric.

python benchmarks/scores.py REDS_DIRECTORY
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from measure import print_table

from spikeline.api.evaluate import evaluate
from spikeline.core.hashing import hash_json
from spikeline.learning.evaluation.report import METRIC_COLUMNS, describe_protocol, format_score
from spikeline.learning.evaluation.scorer import ScoreRow
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.writer import SimulationDestination, write_simulation
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.pipeline.graph.dag import get_producer_name
from spikeline.pipeline.graph.loader import list_built_in_graphs
from spikeline.pipeline.graph.validation import load_graph

SCENES = ("still", "slow", "fast", "dark", "noisy")
# The built-in balloon scene is independent of the training data, which is made from photographs.
SEED, SIZE, READOUT_COUNT = 90_001, (192, 128), 321
METRICS_BY_KIND = {
    "image": ("psnr", "ssim"),
    "flow": ("end_point_error",),
    "saliency": ("mae", "max_f", "mean_f", "s_measure"),
}


def merge_graphs(graphs: list[str]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return one graph that computes each distinct stage of `graphs` once, and by output the graphs that save it."""
    stages: dict[str, Any] = {}
    graphs_by_output: dict[str, list[str]] = {}
    for graph in graphs:
        document, new_names = load_graph(graph).to_document(), {}

        def rename_edge(edge: str, new_names: dict[str, str] = new_names) -> str:
            return edge.replace(get_producer_name(edge), new_names[get_producer_name(edge)], 1)

        for name, node in document["stages"].items():
            node["inputs"] = {port: rename_edge(edge) for port, edge in node["inputs"].items()}
            new_names[name] = f"stage_{hash_json(node)[:8]}"
            stages[new_names[name]] = node
        if graph == "reconstruct":
            graphs_by_output.setdefault(rename_edge("initial"), []).append("`initial` alone")
        for edge in (edge for edge in document["save"] if edge != "initial"):
            graphs_by_output.setdefault(rename_edge(edge), []).append(f"`{graph}`")
    return {"stages": stages, "save": list(graphs_by_output)}, graphs_by_output


def simulate_scenes(store: str) -> None:
    for seed, name in enumerate(SCENES, SEED):
        conditions = VALIDATION_CONDITIONS[name]
        scene = Simulation(
            size=SIZE,
            length=READOUT_COUNT,
            seed=seed,
            speed=conditions.appearance.speed,
            light=conditions.gain,
            noise=conditions.noise,
        )
        write_simulation(build_simulation(scene), SimulationDestination.from_path(store, name))


def print_score_tables(rows: list[ScoreRow], graphs_by_output: dict[str, list[str]]) -> None:
    scores: dict[str, dict[str, Any]] = {}
    for row in rows:
        scores.setdefault(row.output, {}).update(row.scores_by_recording)
    recordings = sorted({name for row in rows for name in row.scores_by_recording} - {*SCENES}) + list(SCENES)
    for kind, metrics in METRICS_BY_KIND.items():
        outputs = list(dict.fromkeys(row.output for row in rows if row.kind.name == kind))
        for metric in metrics if outputs else ():
            table = [
                {"graph": ", ".join(graphs_by_output[output])}
                | {
                    name.partition("_key_id")[0]: format_score(metric, scores[output][name]["scores"][metric])
                    for name in recordings
                    if name in scores[output]
                }
                for output in outputs
            ]
            print_table(METRIC_COLUMNS[metric][0], table)


def main(
    reds_directory: Annotated[Path, typer.Argument(help="A directory in the REDS layout.", exists=True)],
    graphs: Annotated[str | None, typer.Option(help="Only these, like tfp,maf.")] = None,
) -> None:
    classic = ["tfp", "tfi", "tfstp", "maf"]
    others = sorted({*list_built_in_graphs()} - {*classic}, key=lambda name: (name == "full", name))
    graph, graphs_by_output = merge_graphs(graphs.split(",") if graphs else classic + others)
    with tempfile.TemporaryDirectory() as directory:
        simulate_scenes(f"{directory}/scenes.zarr")
        rows = [
            row
            for ground_truth in (reds_directory, f"{directory}/scenes.zarr")
            for row in evaluate([graph], ground_truth, executor="local").rows
        ]
    print_score_tables(rows, graphs_by_output)
    speeds = ", ".join(f"{name} {VALIDATION_CONDITIONS[name].appearance.speed:g}" for name in SCENES)
    noise = VALIDATION_CONDITIONS["noisy"].noise
    lines = [
        "REDS clips: the one image at the key read-out, from a run over the whole clip.",
        f"Simulated scenes: the built-in scene at {SIZE[0]}x{SIZE[1]}, which no trainer uses, with seeds from {SEED}; "
        f"every image of {READOUT_COUNT} read-outs. The balloon's top speed in pixels per read-out: {speeds}. "
        f"The sensor is ideal, except in noisy: {noise.photons:g} photons per spike, a fixed pattern of "
        f"{noise.fixed_pattern:.1%}, dark current and hot pixels. The lower gain is dark's.",
        *describe_protocol(rows),
    ]
    print("", *(f"- {line}" for line in lines), sep="\n")


if __name__ == "__main__":
    typer.run(main)
