"""Stores with known contents."""

from dataclasses import replace

import numpy as np

from spikeline.core.range_set import RangeSet
from spikeline.core.series import FLOW, FULL_SCALE, IMAGE, INTERVALS, SALIENCY, SPIKES, Series, table
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.output import Output
from spikeline.storage.store.store import Store

HEIGHT, WIDTH = 35, 51  # odd, so that video export must pad
SPIKE_SERIES = Series(SPIKES, range(261), HEIGHT, WIDTH)
READOUTS = SPIKE_SERIES.clips().readouts  # 20 to 240
RATE = 20_000
ITEMS_PER_CHUNK = 2
BOXES = table("x", "score, raw", max_rows=2)

_t, _y, _x = np.mgrid[: len(READOUTS), :HEIGHT, :WIDTH]
OUTPUT_VALUES = {
    "image": 0.02 * _t + 0.004 * _x + 0.002 * _y,
    "flow": np.stack([(_x - 25) / 4, (_y - 17) / 4], axis=-1) * (_t > 0)[..., None],
    "saliency": (_x > 25) * 1.0,
    "spikes": np.random.default_rng(0).integers(2, size=(len(SPIKE_SERIES), HEIGHT, WIDTH), dtype=np.uint8),
    "intervals": np.broadcast_to(_x[0] + 2, (len(SPIKE_SERIES), HEIGHT, WIDTH)),
    "boxes": np.array([[[t, 0.5], [7, np.nan] if t == 1 else [np.nan] * 2] for t in range(len(READOUTS))]),
}
OUTPUT_KINDS = {
    "image": IMAGE,
    "flow": FLOW,
    "saliency": SALIENCY,
    "spikes": SPIKES,
    "intervals": INTERVALS,
    "boxes": BOXES,
}


def create_output(root, name, series, recording="clip", rate=RATE, items_per_chunk=ITEMS_PER_CHUNK, source="clip.dat"):
    store = Store(Location.from_path(root))
    store.create()
    store.create_recording(recording)
    output = Output(
        store.root / recording / name, CommitRecord(series, rate, items_per_chunk, name, {}, str(source), {}, 40, "cpu")
    )
    output.prepare_directory()
    return output


def commit_items(output, values, *item_ranges):
    kind = output.record.series.kind
    if kind.packed:
        values = np.packbits(values, axis=-1, bitorder="little")
    stored = (np.rint(values * FULL_SCALE) if kind.full_scale else values).astype(kind.dtype)
    for items in item_ranges:
        output.array.write(items.start, stored[items.start : items.stop])
    output.commit(RangeSet.from_ranges(item_ranges), {})


def write_output(root, template_name, *item_ranges, name=None, **options):
    """Write `OUTPUT_VALUES[template_name]`: all items, or only those in `item_ranges`."""
    has_item_per_readout = len(OUTPUT_VALUES[template_name]) == len(SPIKE_SERIES)
    series = replace(SPIKE_SERIES if has_item_per_readout else SPIKE_SERIES.clips(), kind=OUTPUT_KINDS[template_name])
    output = create_output(
        root, name or template_name, series, items_per_chunk=100 if has_item_per_readout else ITEMS_PER_CHUNK, **options
    )
    commit_items(output, OUTPUT_VALUES[template_name], *(item_ranges or [range(len(series))]))
    return output


def write_store(root, names=tuple(OUTPUT_VALUES), **options):
    for name in names:
        write_output(root, name, **options)
    return root
