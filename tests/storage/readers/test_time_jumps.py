"""A jump in time leaves the frames aligned, and is never reported as a loss of bytes."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spikeline.core.frame_layout import make_plain_layout
from spikeline.storage.readers.dat import continuity, reader
from tests.support.recording_files import decode_recording, make_scene, open_test_recording
from tests.support.recordings import make_spikes, write_dat

SIZES = [(16, 8), (28, 18), (32, 24), (64, 48), (100, 50), (128, 96)]
MAX_LENGTH = 260  # read-outs of a take


def simulate_take(scene, size, velocity, seed, *, origin=(0, 0), random_charge=True):
    """Return the spikes, bool (read-out, y, x), of a noise-free sensor that pans at `velocity` (x, y) from `origin`."""
    width, height = size
    if scene == "waves":
        t, y, x = np.ogrid[:MAX_LENGTH, :height, :width]
        x, y = x + origin[0] + velocity[0] * t, y + origin[1] + velocity[1] * t
        light = 0.3 + 0.29 * np.sin(x / 5 + t / 60) * np.cos(y / 4 - t / 110)
    else:
        extent = (width + 100 + int(velocity[0] * MAX_LENGTH), height + 100 + int(velocity[1] * MAX_LENGTH))
        image = make_scene(extent) if scene == "blocks" else np.random.default_rng(0).random(extent[::-1]) ** 2
        corners = (np.array(origin) + np.arange(MAX_LENGTH)[:, None] * np.array(velocity)).astype(int)
        light = 0.05 + 0.6 * np.stack([image[y : y + height, x : x + width] for x, y in corners])
    charge = random_charge * np.random.default_rng(seed).random((height, width)) + light.cumsum(0)
    return np.diff(np.floor(charge), axis=0, prepend=0) > 0


def assert_read_without_loss(spikes):
    size = spikes.shape[:0:-1]
    # The layout is fixed, because its detection rejects some periodic scenes whose pixels all start with zero charge.
    fixed_layout = mock.patch.object(reader, "detect_layout", return_value=(make_plain_layout(*size), 0, ""))
    with tempfile.TemporaryDirectory() as directory, fixed_layout:
        path = write_dat(Path(directory, "a.dat"), spikes)
        for scan_bytes in (continuity.MAX_SCAN_BYTES, 0):
            with mock.patch.object(continuity, "MAX_SCAN_BYTES", scan_bytes):
                recording = open_test_recording(path, size=size)
                assert recording.identity.keys() == {"bytes", "content", "modified"}
                assert np.array_equal(decode_recording(recording), spikes)


def test_skipped_and_repeated_frame_in_smooth_scene_is_not_a_loss():
    spikes = make_spikes(2000)
    spikes[100:200] = spikes[101:201].copy()
    assert_read_without_loss(spikes)


@settings(max_examples=100)
@given(
    scene=st.sampled_from(["waves", "blocks", "texture"]),
    size=st.sampled_from(SIZES),
    velocity=st.sampled_from([(0, 0), (0.05, 0), (0, 0.05), (0.5, 0), (1, 0), (0, 1), (1, 1)]),
    jump=st.sampled_from(["drop", "repeat", "second take", "scene cut"]),
    position=st.integers(4, 130),
    distance=st.sampled_from([1, 2, 4, 7, 15, 40, 96]),
    origin=st.sampled_from([(0, 0), (8, 0), (0, 1), (0, 4), (16, 2), (80, 30)]),
    random_charge=st.booleans(),
    seed=st.integers(0, 99),
)
@example("texture", (128, 96), (0, 1), "drop", 100, 40, (0, 0), True, 0)
@example("texture", (128, 96), (0, 0), "second take", 100, 1, (16, 2), True, 0)
@example("texture", (128, 96), (0.05, 0), "drop", 57, 96, (0, 0), False, 0)
@example("texture", (128, 96), (1, 0), "drop", 52, 7, (0, 4), False, 40)
@example("waves", (100, 50), (0.5, 0), "repeat", 4, 1, (0, 0), False, 0)
def test_time_jump_is_not_a_loss(scene, size, velocity, jump, position, distance, origin, random_charge, seed):
    spikes = simulate_take(scene, size, velocity, seed, random_charge=random_charge)
    if jump in ("drop", "repeat"):
        remainder = spikes[position + distance if jump == "drop" else max(0, position - distance) :]
    else:
        next_scene = scene if jump == "second take" else {"waves": "blocks", "blocks": "texture"}.get(scene, "waves")
        remainder = simulate_take(next_scene, size, velocity, seed + 1, origin=origin, random_charge=random_charge)
    assert_read_without_loss(np.concatenate([spikes[:position], remainder[:100]]))
