"""The base class of the built-in network stages: weights, precision and batching."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from spikeline.core.series import Kind
from spikeline.stages.base import Stage
from spikeline.stages.data.frames import Frames
from spikeline.stages.networks import weights
from spikeline.stages.networks.settings import NetworkSettings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from spikeline.stages.runtime.cuda_graphs import CapturedStep
    from spikeline.stages.runtime.inference_runner import InferenceRunner

# A CPU is fastest when a batch fits in its cache, and a GPU when there are few kernel launches.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 2**17, 2**21
MAX_BATCH_SIZE = 16
CUDA_GRAPH_KERNEL_NAME = "cuda_graph"  # the entry of `disabled_kernels` that disables CUDA graphs


def split_readouts(readouts: range, batch_size: int) -> list[range]:
    """Split `readouts` into consecutive ranges of `batch_size` items. The last range may be shorter."""
    return [readouts[start : start + batch_size] for start in range(0, len(readouts), batch_size)]


class NetworkStage(Stage):
    """A stage that runs one network. Constructing it and computing its identity do not import torch."""

    output: ClassVar[Kind]
    uses_gpu = True
    own_stream = True
    supports_any_stride = False
    spatial_context = 32
    architecture: ClassVar[type[NetworkSettings]]
    shipped_network: ClassVar[str | None] = None  # whose shipped weights are the default, if not `architecture.network`
    is_spiking: ClassVar[bool] = False  # thresholds amplify rounding errors, which rules out Winograd convolutions
    gpu_bytes_per_pixel: ClassVar[tuple[int, int]]  # peak for a batch of one image: in half precision, and in float32

    weights: Path | None = Field(None, description="a safetensors file; by default, the shipped one")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="dtype of the convolutions; auto selects the fastest for the hardware"
    )
    # The next two affect only rounding, so they are excluded from the identity. They are fields so that a resumed run
    # can set them again.
    batch_size: int = Field(
        MAX_BATCH_SIZE,
        ge=1,
        le=MAX_BATCH_SIZE,
        exclude=True,
        description="maximum images per batch; a GPU's free memory may lower it",
    )
    disabled_kernels: tuple[str, ...] = Field(
        (),
        exclude=True,
        description="GPU kernels, or cuda_graph, to replace with plain torch; the self-test adds to it",
    )

    _batch_size: int
    _self_test_seconds: float
    _cuda_graph_step: CapturedStep
    _network: Any  # each subclass narrows this type
    _device: str
    _inference_runner: InferenceRunner

    @abstractmethod
    def build(self, settings: Any) -> nn.Module:
        """Return the untrained network for `settings`, an instance of `architecture`."""

    def identity(self) -> dict[str, Any]:
        """Validate the weights file, and return the parameters with the hash of that file, even if it is shipped."""
        weights.read_settings(self.weights_file, self.architecture)
        return Stage.identity(self.model_copy(update={"weights": self.weights_file}))

    @property
    def weights_file(self) -> Path:
        """The path in `weights`, or by default the path of the shipped weights."""
        if self.weights:
            return self.weights.expanduser()
        return weights.get_shipped_path(self.shipped_network or self.architecture.network)

    def load_network(self) -> nn.Module:
        """Return the network with its weights: unfused, in float32, on the CPU and in evaluation mode."""
        from spikeline.stages.networks.empty_parameters import create_empty_parameters

        settings = weights.read_settings(self.weights_file, self.architecture)
        with create_empty_parameters():
            network = self.build(settings)
        weights.load_weights(network, self.weights_file)
        return network.eval()

    def setup(self, device: str) -> dict[str, Any]:
        """Load and fuse the network on `device`, and on a GPU run the self-test. Return the resolved parameters."""
        import torch

        from spikeline.stages.learned.self_test import run_self_test
        from spikeline.stages.runtime import conv_fusion
        from spikeline.stages.runtime import device as runtime_device
        from spikeline.stages.runtime.cuda_graphs import CapturedStep
        from spikeline.stages.runtime.inference_runner import InferenceRunner

        runtime_device.configure_process()
        precision = runtime_device.get_fastest_precision(device) if self.precision == "auto" else self.precision
        dtype = getattr(torch, precision)
        self._inference_runner = InferenceRunner(device, high_priority=self.stateful)
        self._network = self._inference_runner(
            lambda: conv_fusion.fuse_convolutions(
                self.load_network(), dtype, device, allow_winograd=not self.is_spiking
            )
        )
        self._device, self._batch_size = device, self.batch_size
        on_gpu = device not in ("cpu", "meta")
        self._cuda_graph_step = CapturedStep(
            self.step, enabled=on_gpu and CUDA_GRAPH_KERNEL_NAME not in self.disabled_kernels
        )
        if not on_gpu:
            return {"precision": precision}
        self._self_test_seconds = run_self_test(self)
        self._cuda_graph_step.release_graphs()
        return {"precision": precision} | self.get_gpu_choices()

    def step(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Run the part of the network that `_cuda_graph_step` captures as one CUDA graph.

        A subclass that calls `_cuda_graph_step` overrides this method, with its own positional tensor parameters.
        """
        raise NotImplementedError

    def get_gpu_choices(self) -> dict[str, Any]:
        """Return the parameters that reproduce this stage's current rounding on a GPU."""
        from spikeline.stages.kernels.verification import kernel_failures

        disabled_kernels = {
            *self.disabled_kernels,
            *kernel_failures,
            *([] if self._cuda_graph_step.enabled else [CUDA_GRAPH_KERNEL_NAME]),
        }
        return {"batch_size": self._batch_size, "disabled_kernels": sorted(disabled_kernels)}

    def get_self_test_seconds(self) -> float:
        """Return the duration of the self-test in `setup`."""
        return self._self_test_seconds

    def get_graph_failure(self) -> str | None:
        """Return the reason that this stage's CUDA graph was replaced with plain calls, or None."""
        return self._cuda_graph_step.failure

    def estimate_gpu_bytes(self, pixel_count: int, batch_size: int) -> int:
        """Return an upper bound on the GPU memory of one batch of frames with `pixel_count` pixels."""
        image_count = min(batch_size, max(GPU_BATCH_PIXELS // pixel_count, 1))
        return self.gpu_bytes_per_pixel[self.precision == "float32"] * pixel_count * image_count

    def reduce_gpu_memory(self) -> bool:
        """Switch to batches of one image and no CUDA graph. Return whether that changed anything."""
        changed = self._batch_size > 1 or self._cuda_graph_step.enabled
        self._batch_size, self._cuda_graph_step.enabled = 1, False
        self._cuda_graph_step.release_graphs()
        return changed

    def split_batches(self, readouts: range, shape: tuple[int, int]) -> list[range]:
        """Split `readouts` into batches whose size depends only on the device, `batch_size` and `shape`.

        `shape` is the height and width of the network's input.
        """
        batch_pixels = CPU_BATCH_PIXELS if self._device == "cpu" else GPU_BATCH_PIXELS
        return split_readouts(readouts, min(max(batch_pixels // (shape[0] * shape[1]), 1), self._batch_size))

    def collect_frames(self, readouts: range, shape: tuple[int, int], batches: Iterator[Tensor]) -> Frames:
        """Consume a generator of output batches on the inference thread, and return them as quantized frames.

        Args:
            readouts: The read-outs of all the batches together.
            shape: The frame's height and width. Padding beyond it is cropped.
            batches: Float tensors of shape (read-out, y, x) or (read-out, y, x, component), in read-out order.
        """
        import torch

        from spikeline.stages.kernels.verification import override_policy

        output_shape = (len(readouts), *shape, *([len(self.output.components)] if self.output.components else []))

        def concatenate_batches() -> Frames:
            values, start = torch.empty(output_shape, device=self._device), 0
            for batch in batches:
                values[start : start + len(batch)] = batch[:, : shape[0], : shape[1]]
                start += len(batch)
            return Frames.quantise(readouts, values, self.output)

        with override_policy(disabled=self.disabled_kernels):
            return self._inference_runner(concatenate_batches)
