from spikeline.core.region import Region
from spikeline.core.series import IMAGE, Series
from spikeline.storage.exports.scene import find_scene_region
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.store import Store
from tests.support.recordings import run_pipeline


def test_crops_and_bins_are_located_in_the_sensors_frame(clip, out):
    stages = {
        "cut": {
            "type": "crop",
            "inputs": {"spikes": "spikes"},
            "params": {"left": 3, "top": 1, "width": 9, "height": 8},
        },
        "part": {"type": "tfp", "inputs": {"spikes": "cut"}},
        "binned": {"type": "bin", "inputs": {"image": "image"}, "params": {"pixels": 3}},
        "binned_part": {"type": "bin", "inputs": {"image": "part"}},
    }
    expected = {
        "image": Region(4, 2, 20, 14),
        "part": Region(7, 3, 9, 8),
        "binned": Region(4, 2, 18, 12),
        "binned_part": Region(7, 3, 8, 8),
    }
    run_pipeline({"extends": "tfp", "stages": stages, "save": [*expected]}, clip, out, crop="4,2,20,14")
    records = {name: Store(Location.from_path(out)).find_output("clip", name).record for name in expected}
    assert {name: find_scene_region(record.series, record.recipe) for name, record in records.items()} == expected


def test_frames_that_another_stage_resized_cover_the_whole_frame():
    recipe = {"source.width": 400, "source.height": 250}
    assert find_scene_region(Series(IMAGE, range(1), 224, 224), recipe) == Region(0, 0, 400, 250)
