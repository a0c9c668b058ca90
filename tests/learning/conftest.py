import numpy as np
import pytest
from PIL import Image

from spikeline.learning.simulator.scenes.textures import generate_fractal_noise


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Return a directory of six procedural images."""
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(6):
        image = (0.5 + 0.2 * generate_fractal_noise(rng, (96, 96), (6, 6), 4)).clamp(0, 1)
        Image.fromarray((image * 255).byte().numpy()).save(directory / f"{index}.png")
    return directory
