"""Short versions of benchmarks/long_memory.py."""

import pytest

from benchmarks.long_memory import PSNR_TOLERANCE_DB, SPEED, LongMemoryBenchmark
from spikeline.learning.datasets.images import ImageSequence
from spikeline.storage.filesystem.location import Location


@pytest.fixture
def benchmark(tmp_path):
    return LongMemoryBenchmark(tmp_path, (32, 32))


@pytest.fixture(scope="module")
def source_images(photos):
    return ImageSequence.open(Location.from_path(photos))


@pytest.mark.parametrize("speed", [0, SPEED])
def test_recurrent_psnr_is_stable_on_long_sequence(benchmark, source_images, speed):
    early_psnr, late_psnr, initial_psnr = benchmark.measure_long_sequence(source_images[0], speed, images=90, window=30)
    # The tolerance is wider because these windows have a tenth of the benchmark's pixels.
    assert late_psnr > max(early_psnr - 4 * PSNR_TOLERANCE_DB, initial_psnr)


@pytest.mark.parametrize(("second_image_index", "light_levels"), [(1, (1, 1)), (0, (1, 0.1)), (0, (0.1, 1))])
def test_psnr_recovers_by_fourth_image_after_scene_cut(benchmark, source_images, second_image_index, light_levels):
    psnr_after_cut, fresh_psnr = benchmark.measure_after_cut(
        (source_images[0], source_images[second_image_index]), (SPEED, SPEED), light_levels
    )
    assert psnr_after_cut > fresh_psnr - 1


@pytest.mark.parametrize("light_level", [0, 3])
def test_error_stays_small_on_black_and_saturated_input(benchmark, light_level):
    assert benchmark.measure_constant_input(light_level, images=20) < 0.025
