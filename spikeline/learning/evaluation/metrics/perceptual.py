"""LPIPS, NIQE and BRISQUE. Their published models are downloaded to torch's cache on first use."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from spikeline.errors import InputError, ResourceError, make_unknown_name_error
from spikeline.learning.evaluation.metrics.model_files import download_model, get_model_directory, load_tensors
from spikeline.learning.evaluation.metrics.niqe import compute_niqe
from spikeline.parameters import format_parameter

REQUIRES_GROUND_TRUTH = {"lpips": True, "niqe": False, "brisque": False}
BRISQUE_MODEL_URL = "https://github.com/photosynthesis-team/piq/releases/download/v0.4.0/brisque_svm_weights.pt"
NIQE_MODEL_URL = "https://huggingface.co/chaofengc/IQA-PyTorch-Weights/resolve/main/niqe_modelparameters.mat"

type Metric = Callable[..., Tensor | float]  # takes one or two images of shape (1, 3, y, x), from 0 to 1


class PerceptualMetrics:
    """The models of the metrics `names`, which are keys of `REQUIRES_GROUND_TRUTH`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = list(dict.fromkeys(names))
        for name in self.names:
            if name not in REQUIRES_GROUND_TRUTH:
                raise make_unknown_name_error("perceptual score", name, REQUIRES_GROUND_TRUTH)
        self._metrics = {name: _load_metric(name) for name in self.names}

    @torch.inference_mode()
    def __call__(self, image: Tensor, target: Tensor | None) -> dict[str, float]:
        """Return the scores of `image`. It and `target` are (y, x) or (3, y, x), 0 to 1; only LPIPS needs `target`."""
        rgb_images = [values.float().expand(1, 3, -1, -1) for values in (image, target) if values is not None]
        scores = {}
        for name, metric in self._metrics.items():
            try:
                scores[name] = float(metric(*rgb_images[: 1 + REQUIRES_GROUND_TRUTH[name]]))
            except (AssertionError, RuntimeError):  # piq asserts a variance, and torch a size that fits its kernels
                scores[name] = math.nan
            if not math.isfinite(scores[name]):
                raise InputError(
                    f"{name} is undefined for an image this small ({image.shape[-1]}x{image.shape[-2]}) or uniform; "
                    f"remove it from {format_parameter('perceptual')}"
                )
        return scores


def _load_metric(name: str) -> Metric:
    try:
        with redirect_stdout(sys.stderr):  # keeps the log of the download out of the table on stdout
            return {"lpips": _load_lpips, "niqe": _load_niqe, "brisque": _load_brisque}[name]()
    except ImportError as error:
        raise ResourceError(
            f"{name} needs a library that is missing ({error}); install spikeline[perceptual]"
        ) from None
    except OSError as error:
        raise ResourceError(
            f"cannot download the model of {name} ({error}); without a network, copy it to {get_model_directory()}"
        ) from None


def _load_lpips() -> Metric:
    from torchmetrics.functional.image import lpips
    from torchvision.models import AlexNet_Weights

    load_tensors(download_model(AlexNet_Weights.DEFAULT.url))  # torchvision would unpickle anything
    # The file of the linear layers has the legacy format, so the library's public class cannot load it.
    network = lpips._LPIPS(pretrained=False, net="alex")
    linear_layers = load_tensors(Path(lpips.__file__).parent / "lpips_models/alex.pth")
    for name, weight in linear_layers.items():
        network.get_parameter(name).copy_(weight)
    return partial(network, normalize=True)


def _load_niqe() -> Metric:
    from scipy.io import loadmat

    model = loadmat(download_model(NIQE_MODEL_URL))
    mean, covariance = (torch.from_numpy(model[key]).squeeze() for key in ("mu_prisparam", "cov_prisparam"))
    return lambda images: compute_niqe(images[0], mean, covariance)


def _load_brisque() -> Metric:
    from piq import brisque

    load_tensors(download_model(BRISQUE_MODEL_URL))  # piq would unpickle anything
    return lambda images: brisque(images.double())  # float32 is off by several points on uniform areas
