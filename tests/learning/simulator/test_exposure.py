"""The simulated camera's timing and ground truth, its compiled kernels, and the filmed scenes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from spikeline.errors import InputError
from spikeline.learning.datasets.images import open_video_clips
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.base import GroundTruth
from spikeline.learning.simulator.scenes.filmed import VideoClip
from spikeline.learning.simulator.scenes.photograph import SceneAppearance
from spikeline.learning.simulator.scenes.sampling import sample_image, sample_image_with_torch
from spikeline.learning.simulator.sensor import CHANNEL_WIDTH, Noise, Sensor, fire_pixels_with_torch
from spikeline.learning.ssmt.scene_conditions import SSMTSceneConditions
from spikeline.stages.networks.warping import warp_image
from spikeline.storage.filesystem.location import Location

SHAPE = 64, 64


class RampScene:
    """Uniform light that rises by 0.05 in each read-out."""

    def render_light(self, times):
        return torch.tensor(np.asarray(times) * 0.05 + 0.1).float()[:, None, None].expand(-1, *SHAPE)

    def render_ground_truth(self, readouts):
        return GroundTruth(self.render_light(readouts))


@pytest.mark.parametrize("speed", [0, 3])
def test_readout_holds_the_light_before_its_instant_and_truth_keeps_the_dark_current(speed):
    camera = Camera(RampScene(), Sensor(SHAPE, gain=1, noise=Noise(dark_current=0.05), seed=0), speed=speed)
    mean_rate = camera.record_spikes(11).numpy().mean()
    truth = camera.render_ground_truth(range(5, 6)).image.mean().item()
    assert truth == pytest.approx(0.1 + 5 * 0.05 + 0.05)
    assert mean_rate == pytest.approx(truth - 0.05 / 2, abs=0.003)


def test_dead_pixels_never_fire_and_seams_separate_bands_of_columns():
    def count_spikes(**noise):
        sensor = Sensor((20, 4 * CHANNEL_WIDTH), gain=0.5, noise=Noise(**noise), seed=0)
        return sensor.integrate_light(torch.ones(400, *sensor.charge.shape)).sum(0).float()

    assert (count_spikes(dead_pixels=0.1, dark_current=0.1) == 0).float().mean() == pytest.approx(0.1, rel=0.2)
    steps = count_spikes(seams=0.2).mean(0).diff().abs()
    assert (steps > 1).nonzero().flatten().tolist() == [CHANNEL_WIDTH * index - 1 for index in (1, 2, 3)]


def test_compiled_sensor_equals_torch():
    sensor, light = Sensor((5, 7), gain=1, noise=Noise(), seed=0), torch.rand(50, 5, 7) * 1.5
    charge, expected = sensor.charge.clone(), torch.empty(light.shape, dtype=torch.bool)
    fire_pixels_with_torch(light, charge, expected)
    assert torch.equal(sensor.integrate_light(light), expected)
    assert torch.equal(sensor.charge, charge)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(1, 2), (9, 14)])
def test_compiled_sampling_equals_torch(mode, shape):
    torch.manual_seed(0)
    image, points = torch.rand(shape), torch.randn(3, 20, 20, dtype=torch.complex64) * 30
    assert torch.allclose(sample_image(image, points, mode), sample_image_with_torch(image, points, mode), atol=1e-4)


def build_filmed_scene(kind, seed, *, uses_video):
    noise = torch.rand(1, 1, 40, 40, generator=torch.Generator().manual_seed(seed))
    texture = F.interpolate(noise, (200, 200), mode="bicubic")[0, 0].clamp(0, 1).numpy()
    frames = [texture[2 * index :, 3 * index :][:128, :128].copy() for index in range(4)]
    conditions = SSMTSceneConditions(SceneAppearance(0.15), kind=kind, key_readout=60)
    return conditions.build_camera(
        [texture], (32, 32), RandomSampler(seed), "cpu", [VideoClip(frames)] * uses_video
    ).scene


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kind", "uses_video"), [("warped", False), ("warped", True), ("video", True)])
def test_filmed_scene_has_consistent_flow(kind, uses_video, seed):
    images, flows, _ = build_filmed_scene(kind, seed, uses_video=uses_video).render_ground_truth(range(40, 81, 20))
    true_error, zero_flow_error = (
        (warp_image(images[:-1, None], flows[1:] * scale, "bicubic")[:, 0] - images[1:])[:, 8:-8, 8:-8].abs().mean()
        for scale in (1, 0)
    )
    assert true_error < zero_flow_error / 4


def test_warped_still_is_exact_at_its_key_and_may_be_stale_on_either_side():
    stale_sides = set()
    for seed in range(30):
        scene = build_filmed_scene("warped", seed, uses_video=False)
        errors = scene.render_light([60 - 1e-4, 60]) - scene.render_ground_truth(range(60, 61)).image
        stale_sides.add(tuple((errors.abs().mean((1, 2)) > 1e-4).tolist()))
    assert stale_sides == {(True, False), (False, True), (False, False)}


def test_video_clips_are_read_from_subdirectories_and_need_three_frames(tmp_path):
    (tmp_path / "clip").mkdir()
    for index in range(3):
        with pytest.raises(InputError, match=r"no images|at least 3 frames"):
            open_video_clips(Location.from_path(tmp_path))
        Image.new("L", (8, 8), 51 * index).save(tmp_path / "clip" / f"{index}.png")
    (clip,) = open_video_clips(Location.from_path(tmp_path))
    assert [frame.mean() for frame in clip] == pytest.approx([0, 0.2, 0.4])
