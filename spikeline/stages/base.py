"""The interface between a stage and the pipeline. A stage maps arrays to arrays, and does not use Ray or Zarr."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python

from spikeline.core.hashing import hash_file, map_paths
from spikeline.core.series import CLIP_LENGTH, Kind, Series
from spikeline.errors import ConfigError

type State = dict[str, Any]  # numbers, arrays or tensors by name; the next chunk receives them as NumPy arrays
type Context = tuple[int, int]  # the numbers of read-outs before and after an item

CLIP_CONTEXT: Context = (CLIP_LENGTH // 2, CLIP_LENGTH // 2)


class Stage(BaseModel):
    """The base class of a graph node, which computes a series of items from its inputs, one chunk at a time.

    A subclass sets `inputs` and `output`, and implements `run`. It is a pydantic model: its annotated fields are its
    parameters, which a graph sets with `params`. Instances are immutable, except for attributes that start with `_`.

    The result must not depend on where a recording is divided into chunks. Declare the neighboring read-outs that an
    item needs in `context`, and keep everything that passes from one chunk to the next in `state`. `check_stage`
    tests both.

    Example:
        class Peak(Stage):
            inputs = {"image": IMAGE}
            output = IMAGE
            stateful = True

            decay: float = 0.9

            def run(self, readouts, image, state):
                peaks = []
                for frame in image.numpy():
                    state["peak"] = np.maximum(frame, state.get("peak", 0) * self.decay)
                    peaks.append(state["peak"])
                return np.stack(peaks)

    Attributes:
        inputs: The kind of each input, by the name of the argument of `run` that receives it.
        output: The kind of the output, or a dict of kinds by name. Several outputs have the same read-outs and frame
            size, and `run` returns them as a dict.
        version: Increase it to mark stored outputs as out of date, when the results change for a reason outside the
            stage's source, such as a library upgrade.
        stateful: Whether `run` takes `state`. The chunks of a recording are then computed in order.
        uses_rate: Whether `run` takes `rate`: the recording's read-outs per second, or None if that is unknown. The
            rate is then part of the output's fingerprint.
        uses_gpu: Whether the stage runs on a GPU when one is available.
        own_stream: Whether `run` may overlap with other stages on the same GPU. It never overlaps with itself.
        view: Whether the stage is cheaper to recompute in each consumer's process than to transfer there.
        supports_any_stride: Whether `run` receives the items at the stride of the run, in one sequence with one state.
            If false, it always receives items that are 20 read-outs apart, and the pipeline builds any other stride
            from several calls. By default it is true for a stage that takes no spikes, no intervals and no context.
        spatial_context: How many pixels around a pixel affect its result. In a run with a crop, the stage receives a
            margin of this width, which is then removed from its output.
        seconds_per_pixel: The estimated time on one core for each pixel of one item. The estimates select the chunk
            size and the executor, and do not affect results.
        scratch_per_pixel: The estimated bytes of working memory that `run` needs for each pixel of a frame,
            independent of the chunk size.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    inputs: ClassVar[dict[str, Kind]]
    output: ClassVar[Kind | dict[str, Kind]]
    version: ClassVar[int] = 1
    stateful: ClassVar[bool] = False
    uses_rate: ClassVar[bool] = False
    uses_gpu: ClassVar[bool] = False
    own_stream: ClassVar[bool] = False
    view: ClassVar[bool] = False
    supports_any_stride: ClassVar[bool | None] = None
    spatial_context: ClassVar[int] = 0
    seconds_per_pixel: ClassVar[float] = 1e-8
    scratch_per_pixel: ClassVar[int] = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"cannot set self.{name}: keep values for the next chunk in `state`, "
                f"and values that `setup` loads in self._{name}"
            )
        super().__setattr__(name, value)

    @classmethod
    def get_output_kinds(cls) -> dict[str, Kind]:
        """Return `output` as a dict by port name. The port of a single output is named ""."""
        return cls.output if isinstance(cls.output, dict) else {"": cls.output}

    def runs_backward(self) -> bool:
        """Return whether a stateful stage receives its chunks from last to first.

        The read-outs within each chunk ascend in both cases.
        """
        return False

    def series(self, inputs: dict[str, Series]) -> Series:
        """Return the read-outs and the frame size of the output.

        By default they are those of the first input, and all inputs must have the same frame size. Override this
        method to change the size or the stride, by returning `dataclasses.replace` of an input's series.

        Args:
            inputs: The series of each input, by name, over the whole range that is processed.

        Returns:
            The series of the output. Its `kind` is ignored, and is taken from `output`.
        """
        if len({(series.width, series.height) for series in inputs.values()}) > 1:
            sizes = ", ".join(f"{port} is {series.width}x{series.height}" for port, series in inputs.items())
            raise ConfigError(f"its inputs differ in size: {sizes}")
        return inputs[next(iter(self.inputs))]

    def context(self) -> dict[str, Context]:
        """Return how many read-outs of each input an item needs around its own read-out.

        Returns:
            (before, after) by input name. An input that is not listed has (0, 0). `run` receives less context at the
            start and the end of a recording.
        """
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the JSON values that determine the result, in addition to the inputs and the stage's code.

        They are part of the output's fingerprint, so a change marks stored outputs as out of date. By default they
        are the parameters, with each `Path` replaced by the hash of its file. The pipeline calls this method before
        any worker starts, so an override can also reject invalid files early.
        """
        return to_jsonable_python(map_paths(self.model_dump(), hash_file))

    def setup(self, device: str) -> dict[str, Any]:
        """Load what `run` needs, such as a network, into attributes that start with `_`.

        Each worker calls this method once, before its first call of `run`.

        Args:
            device: "cpu", or "cuda" in a worker that has a GPU.

        Returns:
            The parameters that were selected for the hardware, such as a precision; usually none. A resumed run sets
            them to the same values, so that its rounding is the same.
        """
        return {}

    @abstractmethod
    def run(self, readouts: range, *args: Any, **inputs: Any) -> Any:
        """Compute the items of one chunk.

        One instance serves many recordings, so do not keep a recording's data on `self`.

        Args:
            readouts: The read-outs of the items to compute, counted from the start of the recording.
            **inputs: One keyword for each of the stage's inputs: a read-only `Spikes`, `Intervals` or `Frames` that
                covers `readouts` and the declared `context`. A stateful stage also receives `state`, a dict of
                numbers, arrays or tensors to update in place. It is empty for the first chunk of a recording, and
                its values reach the next chunk as NumPy arrays.

        Returns:
            An array or a tensor with one item for each of `readouts`, or a dict of these if there are several outputs.

            - `IMAGE`, `SALIENCY`: floats of shape (read-out, y, x), which are clamped to the range 0 to 1.
            - `FLOW`: floats of shape (read-out, y, x, 2), the x and y displacement in pixels.
            - `SPIKES`: 0 or 1, of shape (read-out, y, x).
            - `table(...)`: for each read-out, at most `max_rows` rows, as numbers of shape (row, column).
        """


class ClipStage(Stage):
    """A stage that produces one item for each clip of its first input.

    A clip is 41 read-outs, and consecutive clips are 20 read-outs apart. An item has the read-out at the center of its
    clip. By default, the context of every input is the whole clip. The stage needs no code for other strides: see
    `supports_any_stride`.
    """

    def series(self, inputs: dict[str, Series]) -> Series:
        return super().series(inputs).clips()

    def context(self) -> dict[str, Context]:
        return dict.fromkeys(self.inputs, CLIP_CONTEXT)
