"""`spikeline.evaluate`. It connects `pipeline` to `learning.evaluation`, which do not import each other."""

from __future__ import annotations

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from spikeline.api.run import run
from spikeline.api.validation import check_positive_integer, resolve_output_file
from spikeline.core.series import CLIP_STRIDE, IMAGE, KINDS
from spikeline.core.units import format_count, parse_names
from spikeline.errors import InputError, ParameterError, StoreError
from spikeline.learning.evaluation.external import ExternalSubject
from spikeline.learning.evaluation.ground_truth import (
    EvaluationCase,
    EvaluationSet,
    find_ground_truth,
    find_simulated_cases,
)
from spikeline.learning.evaluation.metrics.perceptual import REQUIRES_GROUND_TRUTH, PerceptualMetrics
from spikeline.learning.evaluation.report import Evaluation
from spikeline.learning.evaluation.scorer import Scorer
from spikeline.learning.simulator.sensor import DEFAULT_GAIN
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.loader import GraphSource, list_built_in_graphs
from spikeline.pipeline.graph.validation import load_graph
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.store.output import Output
from spikeline.storage.store.store import Store

type Subject = GraphSource | np.ndarray

NO_TRUTH_PROTOCOL = "none; every image is scored by itself"


def evaluate(
    subjects: Subject | Iterable[Subject],
    truth: str | os.PathLike[str] | None = None,
    *,
    json: str | os.PathLike[str] | None = None,
    gain: float | None = None,
    white: float | None = None,
    perceptual: str | Iterable[str] | None = None,
    stride: int = CLIP_STRIDE,
    crop: str | Sequence[int] | None = None,
    set: Mapping[str, Any] | None = None,
    save: str | Iterable[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Evaluation:
    """Score images, flow and saliency against the ground truth.

    Args:
        subjects: One or several stores to score, graphs to run and then score, and results of other methods: a
            directory of images, an image or `.npy` file, or an array.
        truth: What `simulate` wrote, or a REDS or SVS directory. By default, each store's own ground truth.
        json: A file for the scores, which also lists them by recording.
        gain: The spikes per read-out of white. The default is 0.6; a simulation records its own.
        white: The value of white in the results of other methods, after integers are scaled to 0 to 1; by default 1.
        perceptual: Further metrics, from "lpips", "niqe" and "brisque". They need `spikeline[perceptual]`.
        stride: The read-outs from one image of each graph to the next. Images that have a ground truth are scored.
        crop: The pixels that each graph computes, as for `run`.
        set: Parameter values by "STAGE.PARAMETER", which override those of each graph.
        save: The outputs of each graph to score, in place of the graph's own list.
        out: A directory in which each graph's store is kept. By default, the stores are temporary.
        overwrite: Whether to replace the file `json`, and outputs in `out` that are out of date.
        **options: Further keyword arguments of `run`, such as `device`, `executor` and `listener`.

    Returns:
        The scores, with one of `rows` for each subject and output. It prints as a table with the protocol.
    """
    json_file = None if json is None else resolve_output_file("json", json, ".json", overwrite=overwrite)
    for name, value, meaning in (("gain", gain, "firing rate"), ("white", white, "value")):
        if value is not None and not (math.isfinite(value) and value > 0):
            raise ParameterError(
                f"{format_parameter(name)} is the {meaning} of white, and must be above 0, not {value}"
            )
    metric_names = parse_names(() if perceptual is None else perceptual)
    requested_outputs = None if save is None else parse_names(save)

    subjects_by_label = _label_subjects(subjects)
    graphs, stores, image_sources = _classify_subjects(subjects_by_label)
    if white is not None and not image_sources:
        raise ParameterError(f"{format_parameter('white')} applies to image files and arrays, and none was named")
    check_positive_integer("stride", stride)
    if not graphs and (set or save or out or crop or stride != CLIP_STRIDE):
        parameters = "{}, {}, {}, {} and {}".format(*map(format_parameter, ("stride", "crop", "set", "save", "out")))
        raise ParameterError(f"{parameters} apply to graphs, and none was named")
    if truth is None and graphs:
        raise ParameterError(
            f"give {format_parameter('truth')}: the recordings to run {next(iter(graphs))} on, with their ground truth"
        )

    # Every subject is checked before the first graph runs.
    common_truth = None if truth is None else find_ground_truth(Location.from_path(truth), gain)
    truth_by_label = {
        label: common_truth or _find_store_truth(stores[label], gain, metric_names) for label in [*stores, *graphs]
    }
    if image_sources and not common_truth:
        _check_no_reference_metrics(next(iter(image_sources)), metric_names)
    external_subjects = {
        label: ExternalSubject(label, source, common_truth, white or 1) for label, source in image_sources.items()
    }
    edges_by_label = {
        label: _select_scorable_edges(graph, truth_by_label[label], set, requested_outputs)
        for label, graph in graphs.items()
    }
    store_locations = _assign_store_locations(list(graphs), out) if out else {}

    scorer = Scorer(PerceptualMetrics(metric_names))
    protocols = (subject_truth.protocol for subject_truth in (common_truth, *truth_by_label.values()) if subject_truth)
    notes = [f"Truth: {protocol}." for protocol in dict.fromkeys(protocols) or [NO_TRUTH_PROTOCOL]]
    for label in subjects_by_label:
        if label in external_subjects:
            notes += external_subjects[label].score(scorer)
        elif label in stores:
            notes += _score_store(label, stores[label], truth_by_label[label], scorer)
        else:
            run_options = options | {"set": set, "save": edges_by_label[label], "overwrite": overwrite}
            run_options |= {"stride": stride, "crop": crop}
            for output, case in _run_graph(
                graphs[label], truth_by_label[label], store_locations.get(label), run_options
            ):
                scorer.score_output(label, output, case)
    if graphs:
        notes.append("Graphs ran over whole recordings, from the first read-out that puts an image on the truth.")
    evaluation = Evaluation(list(scorer.rows.values()), notes)
    if json_file:
        json_file.write(evaluation.to_json().encode())
    return evaluation


def _label_subjects(subjects: Subject | Iterable[Subject]) -> dict[str, Subject]:
    """Return the subjects by their labels in the table. Several dicts or arrays are numbered, as they have no name."""
    subject_list = [subjects] if isinstance(subjects, str | os.PathLike | Mapping | np.ndarray) else list(subjects)
    if not subject_list:
        raise ParameterError(f"{format_parameter('subjects')} is empty; name a store, a graph or images")
    labels = [*map(_get_label, subject_list)]
    return {
        label + (str(index) if isinstance(subject, Mapping | np.ndarray) and labels.count(label) > 1 else ""): subject
        for index, (label, subject) in enumerate(zip(labels, subject_list, strict=True))
    }


def _classify_subjects(
    subjects_by_label: Mapping[str, Subject],
) -> tuple[dict[str, GraphSource], dict[str, Store], dict[str, Location | np.ndarray]]:
    """Return the graphs, the stores and the results of other methods, each by label."""
    graphs, stores, image_sources = {}, {}, dict[str, Location | np.ndarray]()
    for label, subject in subjects_by_label.items():
        if isinstance(subject, np.ndarray):
            image_sources[label] = subject
        elif _is_graph(subject):
            graphs[label] = subject
        elif (store := Store(Location.from_path(str(subject)))).exists():
            stores[label] = store
        elif store.root.stat():
            image_sources[label] = store.root
        else:
            raise StoreError(f"{store.root} does not exist")
    return graphs, stores, image_sources


def _get_label(subject: Subject) -> str:
    if isinstance(subject, np.ndarray):
        return "array"
    if isinstance(subject, Mapping):
        return "graph"
    if not isinstance(subject, str | os.PathLike):
        raise ParameterError(
            f"{format_parameter('subjects')} takes paths, graphs and NumPy arrays, not a {type(subject).__name__}; "
            "convert an array or a tensor with `numpy.asarray`"
        )
    return str(Location.from_path(subject) if "://" in os.fspath(subject) else subject)  # without a URL's credentials


def _is_graph(subject: GraphSource) -> bool:
    """A single word that is not an existing path counts as a graph, so that a misspelled name gets a suggestion."""
    if isinstance(subject, Mapping) or (name := os.fspath(subject)) in list_built_in_graphs():
        return True
    return name.endswith((".yaml", ".yml")) or not ({".", "/"} & {*name} or Location.from_path(name).stat())


def _assign_store_locations(labels: Sequence[str], directory: str | os.PathLike[str]) -> dict[str, Location]:
    names = {label: os.path.splitext(os.path.basename(label))[0] for label in labels}
    if len({*names.values()}) < len(names):
        raise ParameterError(
            f"two graphs have the same name, and would share a store in {format_parameter('out')}; rename one"
        )
    return {label: Location.from_path(directory) / name for label, name in names.items()}


def _find_store_truth(store: Store, gain: float | None, metric_names: Sequence[str]) -> EvaluationSet:
    """Return the ground truth of a simulated store. Any other store allows only no-reference metrics."""
    if find_simulated_cases(store):
        return find_ground_truth(store.root, gain)
    _check_no_reference_metrics(str(store.root), metric_names)
    cases = [
        EvaluationCase(name, store.root, ReaderOptions(), None, range(0), {}, gain or DEFAULT_GAIN)
        for name in store.list_recordings()
    ]
    return EvaluationSet(NO_TRUTH_PROTOCOL, cases)


def _check_no_reference_metrics(label: str, metric_names: Sequence[str]) -> None:
    """Raise `InputError` unless `metric_names` can score the subject `label`, which has no ground truth."""
    if not metric_names or any(REQUIRES_GROUND_TRUTH.get(name) for name in metric_names):
        raise InputError(
            f"{label} holds no truth; give {format_parameter('truth')}, "
            f"or only {format_parameter('perceptual', 'niqe,brisque')}"
        )


def _select_scorable_edges(
    source: GraphSource, truth: EvaluationSet, overrides: Mapping[str, Any] | None, save: Sequence[str] | None
) -> list[str]:
    """Return the graph's saved outputs that have a ground truth. The others need not be computed."""
    graph = load_graph(source, overrides, save)
    kinds_by_edge = {edge: kind for node in graph.nodes.values() for edge, kind in node.outputs.items()}
    truth_kinds = {kind for case in truth.cases for kind in case.ground_truth_readers}
    if not (edges := [edge for edge in graph.save if KINDS.get(kinds_by_edge[edge].name) in truth_kinds]):
        kind_names = " and ".join(sorted(kind.name for kind in truth_kinds))
        raise ParameterError(f"{_get_label(source)} saves {', '.join(graph.save)}, and the truth has only {kind_names}")
    return edges


def _run_graph(
    graph: GraphSource, truth: EvaluationSet, store_location: Location | None, run_options: dict[str, Any]
) -> Iterator[tuple[Output, EvaluationCase]]:
    """Run `graph` on every case, and yield each scorable output with its case.

    Cases with the same start, pattern and reader options share a run, which loads the networks only once.
    """
    case_groups: dict[tuple[int, str | None, ReaderOptions], list[EvaluationCase]] = defaultdict(list)
    for case in truth.cases:
        case_groups[case.get_start_readout(run_options["stride"]), case.bayer, case.reader_options].append(case)
    for (start, bayer, options), cases in case_groups.items():
        with nullcontext(store_location) if store_location else tempfile.TemporaryDirectory(prefix="spikeline-") as out:
            store, files = Store(Location.from_path(out)), [case.spikes_location.url for case in cases]
            case_options: dict[str, Any] = {"start": start, "size": options.size, "insist": options.insist}
            case_options["bayer"] = bayer or "none"  # the ground truth says whether the recording is a mosaic
            report = run(graph, files, store.root.url, **case_options | run_options)
            for recording_name, case in zip(report.recordings, cases, strict=True):
                for edge in run_options["save"]:
                    output = store.find_output(recording_name, edge)
                    if output and KINDS.get(output.record.series.kind.name) in case.ground_truth_readers:
                        yield output, case


def _score_store(label: str, store: Store, truth: EvaluationSet, scorer: Scorer) -> list[str]:
    """Add the outputs of `store` to `scorer`, and return notes on the outputs and recordings that were skipped."""
    recordings = store.list_recordings()
    cases = [case for case in truth.cases if case.name in recordings]
    if not cases:
        raise InputError(
            f"{store.root} has none of the truth's recordings, such as {truth.cases[0].name!r}; "
            f"it has {', '.join(recordings[:3]) or 'none'}"
        )
    scored_count, skipped_names = 0, set()
    for case in cases:
        for name in store.list_outputs(case.name):
            output = store.find_output(case.name, name)
            if not output or output.record.is_simulated:
                continue
            if KINDS.get(output.record.series.kind.name) in (case.ground_truth_readers or [IMAGE]):
                scorer.score_output(label, output, case)
                scored_count += 1
            else:
                skipped_names.add(name)
    if not scored_count:
        raise InputError(f"{store.root} holds no output of a kind that has a truth; run a graph into it first")
    notes = []
    if skipped_names:
        notes.append(f"Not scored in {label}, for lack of a truth: {', '.join(sorted(skipped_names))}.")
    if missing_count := len(truth.cases) - len(cases):
        notes.append(f"{label} lacks {missing_count} of the truth's {format_count(len(truth.cases), 'recording')}.")
    if extra_count := len(recordings) - len(cases):
        notes.append(f"Not scored in {label}, for lack of a truth: {format_count(extra_count, 'recording')}.")
    return notes
