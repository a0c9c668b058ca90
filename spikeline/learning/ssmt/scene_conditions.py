"""The distribution of the simulated scenes that the reconstruction networks are trained and validated on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.base import Scene
from spikeline.learning.simulator.scenes.filmed import (
    InterpolatedVideoScene,
    VideoClip,
    VideoCrop,
    build_warped_photograph,
    build_warped_video_frame,
)
from spikeline.learning.simulator.scenes.photograph import SceneAppearance, build_photograph_scene
from spikeline.learning.simulator.scenes.switched_light import LightSwitch, SwitchedLightScene
from spikeline.learning.simulator.sensor import DEFAULT_GAIN, NO_NOISE, Noise, Sensor

VIDEO_FRAME_FRACTION = 0.55  # of the warped stills, if there are videos
INTERPOLATED_VIDEO_FRACTION = 0.06  # of the filmed scenes, if there are videos
DIM_GAIN = 0.15  # below this firing rate of white, real sensors show a stronger pattern


@dataclass(frozen=True)
class SSMTSceneConditions:
    """A scene's appearance and its sensor.

    Attributes:
        appearance: The speed and the degradations.
        gain: The firing rate of white, in spikes per read-out.
        noise: The sensor's noise.
        kind: "layers" is moving layers of photographs, "warped" a `WarpedStillScene` of a photograph or a video
            frame, and "video" an interpolated video.
        key_readout: The read-out at which a warped scene shows its still.
        switch: An abrupt change of the illumination.
    """

    appearance: SceneAppearance
    gain: float = DEFAULT_GAIN
    noise: Noise = NO_NOISE
    kind: Literal["layers", "warped", "video"] = "layers"
    key_readout: int = 7 * CLIP_STRIDE
    switch: LightSwitch | None = None

    def build_camera(
        self,
        photographs: Sequence[np.ndarray],
        shape: tuple[int, int],
        sampler: RandomSampler,
        device: str,
        videos: Sequence[VideoClip] = (),
    ) -> Camera:
        """Build a camera on a random scene with these conditions.

        Args:
            photographs: The images to choose from, each float32 (y, x), 0 to 1.
            shape: The frame's height and width.
            sampler: The source of all random choices, including the sensor's seed.
            device: "cpu" or "cuda".
            videos: The clips to choose from. The kind "video" needs at least one.
        """
        scene: Scene
        appearance = self.appearance
        if self.kind == "layers":
            scene = build_photograph_scene(photographs, shape, appearance, sampler, device)
        elif self.kind == "video":
            period = 15 + sampler.sample_index(30)
            video = VideoCrop(videos, shape, sampler, device)
            scene = InterpolatedVideoScene(video, period, sampler.sample_index(2 * period * len(video.clip.frames)))
        elif videos and sampler.sample_bernoulli(VIDEO_FRAME_FRACTION):
            video = VideoCrop(videos, shape, sampler, device)
            scene = build_warped_video_frame(video, shape, appearance.speed, self.key_readout, sampler)
        else:
            scene = build_warped_photograph(photographs, shape, appearance, self.key_readout, sampler, device)
        scene = SwitchedLightScene(scene, self.switch) if self.switch else scene
        sensor = Sensor(shape, gain=self.gain, noise=self.noise, seed=sampler.sample_index(2**62), device=device)
        return Camera(scene, sensor, speed=appearance.speed)


VALIDATION_CONDITIONS = {
    "still": SSMTSceneConditions(SceneAppearance(0)),
    "slow": SSMTSceneConditions(SceneAppearance(0.08)),
    "fast": SSMTSceneConditions(SceneAppearance(0.5)),
    "dark": SSMTSceneConditions(SceneAppearance(0.12), gain=0.12),
    "noisy": SSMTSceneConditions(
        SceneAppearance(0.12), noise=Noise(photons=400, fixed_pattern=0.035, dark_current=0.002, hot_pixels=3e-4)
    ),
    "dim": SSMTSceneConditions(
        SceneAppearance(0.05),
        gain=0.03,
        noise=Noise(photons=1000, fixed_pattern=0.1, dark_current=0.002, hot_pixels=1e-3, dead_pixels=1e-3, seams=0.02),
    ),
    "grainy": SSMTSceneConditions(SceneAppearance(0.12, grain=0.02, contrast=0.6)),
    "warped": SSMTSceneConditions(SceneAppearance(0.15), kind="warped"),
    "glare": SSMTSceneConditions(SceneAppearance(0.6, glare=0.2), gain=1.2),
}


def sample_conditions(
    sampler: RandomSampler,
    *,
    grain_fraction: float,
    noise_fraction: float,
    filmed_fraction: float,
    has_videos: bool,
    saturation_fraction: float = 0,
) -> SSMTSceneConditions:
    """Sample training conditions: mostly typical light and speed, and occasionally extreme values.

    Args:
        sampler: The source of all random choices.
        grain_fraction: The probability of grain, in a scene of layers.
        noise_fraction: The probability of sensor noise. It is an eighth of this in a filmed scene.
        filmed_fraction: The probability of a warped still or an interpolated video.
        has_videos: Whether `build_camera` will receive videos.
        saturation_fraction: The probability of `_add_saturation`, in a scene of layers.
    """
    is_filmed = sampler.sample_bernoulli(filmed_fraction)
    if sampler.sample_bernoulli(0.9 if is_filmed else 0.4):
        gain = sampler.sample_uniform(0.55, 0.65)
    else:
        gain = sampler.sample_log_uniform(*((0.05, 1.3) if sampler.sample_bernoulli(0.8) else (0.002, 0.05)))
    noise = Noise(
        photons=sampler.sample_log_uniform(150, 40000),
        fixed_pattern=sampler.sample_uniform(0, 0.15 if gain < DIM_GAIN and sampler.sample_bernoulli(0.6) else 0.055),
        dark_current=sampler.sample_uniform(0, min(0.006, gain / 5)),
        hot_pixels=sampler.sample_log_uniform(1e-4, 2e-3),
        dead_pixels=sampler.sample_log_uniform(5e-5, 1e-3),
        seams=sampler.sample_uniform(0, 0.02) * sampler.sample_bernoulli(0.3),
    )
    noise = noise if sampler.sample_bernoulli(noise_fraction / 8 if is_filmed else noise_fraction) else NO_NOISE
    contrast = sampler.sample_uniform(0.2, 1) if sampler.sample_bernoulli(0.3) else 1
    appearance = SceneAppearance(sampler.sample_log_uniform(0.04, 0.4), contrast=contrast)
    if is_filmed:
        is_video = has_videos and sampler.sample_bernoulli(INTERPOLATED_VIDEO_FRACTION)
        return SSMTSceneConditions(appearance, gain, noise, "video" if is_video else "warped")
    period = CLIP_STRIDE if sampler.sample_bernoulli(0.5) else 8 + sampler.sample_index(50)
    appearance = replace(
        appearance,
        speed=sampler.sample_log_uniform(*((0.04, 0.7) if sampler.sample_bernoulli(0.75) else (0.005, 3)))
        * sampler.sample_bernoulli(0.87),
        grain=sampler.sample_log_uniform(0.006, 0.045) * sampler.sample_bernoulli(grain_fraction),
        grain_timing=(period, sampler.sample_index(period) * sampler.sample_bernoulli(0.5)),
        edge_gain=sampler.sample_log_uniform(1, 8) * sampler.sample_bernoulli(0.3),
        flicker=sampler.sample_uniform(0, 0.3) * sampler.sample_bernoulli(0.08),
    )
    conditions = SSMTSceneConditions(appearance, gain, noise)
    is_saturated = saturation_fraction and sampler.sample_bernoulli(saturation_fraction)
    return _add_saturation(conditions, sampler) if is_saturated else conditions


def _add_saturation(conditions: SSMTSceneConditions, sampler: RandomSampler) -> SSMTSceneConditions:
    """Add a large contrast at rates up to saturation: fast, bright patches, or an abrupt change of the light."""
    conditions = replace(conditions, gain=sampler.sample_uniform(0.6, 1.6))
    level = sampler.sample_log_uniform(0.04, 0.5)
    if sampler.sample_bernoulli(0.6):
        speed = sampler.sample_log_uniform(0.15, 2)
        return replace(conditions, appearance=replace(conditions.appearance, glare=level, speed=speed, grain=0))
    start = sampler.sample_uniform(0, 6 * CLIP_STRIDE)
    levels = (level, 1.0) if sampler.sample_bernoulli(0.5) else (1.0, level)
    return replace(conditions, switch=LightSwitch((start, start + sampler.sample_log_uniform(1, 20)), levels))
