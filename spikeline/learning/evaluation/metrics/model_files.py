"""Downloads the published models of the perceptual metrics, and reads their pickles without running code."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from spikeline.errors import InputError

TENSOR_GLOBALS = {
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch.DoubleStorage",
    "torch.FloatStorage",
    "torch.cuda.FloatStorage",
}


def get_model_directory() -> Path:
    """Return the directory of the downloaded models, which the environment variable `TORCH_HOME` moves."""
    return Path(torch.hub.get_dir(), "checkpoints")


def download_model(url: str) -> Path:
    """Return the file of `url` in the model directory, after downloading it if it is not there."""
    file = get_model_directory() / url.rpartition("/")[2]
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(file))
    return file


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in TENSOR_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def load_tensors(file: Path) -> Any:
    """Return the contents of a `torch.save` file. Unlike torch's tensors-only loader, this reads the legacy format.

    Raises:
        InputError: The file holds anything except tensors in plain containers.
    """
    pickle_module = SimpleNamespace(
        __name__="pickle",
        Unpickler=_TensorUnpickler,
        load=lambda stream, **options: _TensorUnpickler(stream, **options).load(),
    )
    try:
        if zipfile.is_zipfile(file):  # the current format, which may also hold TorchScript
            return torch.load(file, "cpu", weights_only=True)
        return torch.load(file, "cpu", pickle_module, weights_only=False)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{file} is not a file of tensors: {error}") from None
