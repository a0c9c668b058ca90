"""Finds or downloads the files of the backbone. Importing this module imports neither torch nor transformers."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from spikeline.errors import InputError, ResourceError

REPOSITORY, REVISION = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
CONFIG_FILE, WEIGHTS_FILE = FILE_NAMES = "config.json", "model.safetensors"


def find_backbone(directory: Path | None) -> Path:
    """Return a directory that holds `FILE_NAMES`: `directory`, or by default the model hub's cache of `REPOSITORY`.

    A file that is not in the cache is downloaded. A cached file needs no network.

    Raises:
        ResourceError: The extra is not installed, or the download failed.
        InputError: `directory` lacks a file.
    """
    if not find_spec("transformers"):
        raise ResourceError("accurate_saliency needs the library transformers; install spikeline[saliency]")
    if directory is None:
        return _download_backbone()
    directory = directory.expanduser()
    for name in FILE_NAMES:
        if not (directory / name).is_file():
            raise InputError(
                f"the backbone directory {directory} has no {name}; it needs {CONFIG_FILE} and {WEIGHTS_FILE}, "
                f"as in {REPOSITORY}"
            )
    return directory


def _download_backbone() -> Path:
    import httpx2
    from huggingface_hub import hf_hub_download

    try:
        paths = [Path(hf_hub_download(REPOSITORY, name, revision=REVISION)) for name in FILE_NAMES]
    except (OSError, httpx2.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ResourceError(
            f"cannot download the backbone {REPOSITORY} ({cause}); connect to the network, or copy its {CONFIG_FILE} "
            f"and {WEIGHTS_FILE} to a directory, and set the parameter `backbone` to that directory"
        ) from None
    return paths[0].parent
