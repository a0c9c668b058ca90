"""Finds a stage class by name. A stage's module is imported only when a graph uses it."""

from __future__ import annotations

import importlib
import traceback
from pathlib import Path
from typing import NamedTuple

from pydantic import PydanticUserError

from spikeline.errors import ConfigError, SpikelineError, make_unknown_name_error
from spikeline.stages.base import Stage
from spikeline.stages.plugins.importer import import_stage_module

ENTRY_POINT_GROUP = "spikeline.stages"


class BuiltInStage(NamedTuple):
    """The registration of a built-in stage.

    Attributes:
        target: `module:Class`. Update it when the class is moved or renamed.
        stored_name: Identifies the stage in fingerprints. Changing it makes users' stored outputs out of date.
    """

    target: str
    stored_name: str


BUILT_IN_STAGES = {
    "decode": BuiltInStage("spikeline.stages.preprocessing.decode:Decode", "Decode"),
    "interval": BuiltInStage("spikeline.stages.preprocessing.interval:Interval", "Interval"),
    "crop": BuiltInStage("spikeline.stages.preprocessing.crop:Crop", "Crop"),
    "bin": BuiltInStage("spikeline.stages.postprocessing.bin:Bin", "Bin"),
    "torch": BuiltInStage("spikeline.stages.learned.clip_module:ClipModule", "ClipModule"),
    "tfp": BuiltInStage("spikeline.stages.classic.tfp:TFP", "TFP"),
    "tfi": BuiltInStage("spikeline.stages.classic.tfi:TFI", "TFI"),
    "tfstp": BuiltInStage("spikeline.stages.classic.tfstp:TFSTP", "TFSTP"),
    "maf": BuiltInStage("spikeline.stages.classic.maf:MAF", "MAF"),
    "initial": BuiltInStage("spikeline.stages.learned.initial:Initial", "Initial"),
    "flow": BuiltInStage("spikeline.stages.learned.flow:Flow", "Flow"),
    "fine_flow": BuiltInStage("spikeline.stages.learned.fine_flow:FineFlow", "FineFlow"),
    "refine_flow": BuiltInStage("spikeline.stages.optical_flow.refine_flow:RefineFlow", "RefineFlow"),
    "transfer": BuiltInStage("spikeline.stages.learned.transfer:Transfer", "Transfer"),
    "fast": BuiltInStage("spikeline.stages.learned.fast:Fast", "Fast"),
    "demosaic": BuiltInStage("spikeline.stages.learned.demosaic:Demosaic", "Demosaic"),
    "linear_demosaic": BuiltInStage("spikeline.stages.color.linear_demosaic:LinearDemosaic", "LinearDemosaic"),
    "merge": BuiltInStage("spikeline.stages.postprocessing.merge:Merge", "Merge"),
    "learned_merge": BuiltInStage("spikeline.stages.learned.learned_merge:LearnedMerge", "LearnedMerge"),
    "splice": BuiltInStage("spikeline.stages.postprocessing.splice:Splice", "Splice"),
    "saliency": BuiltInStage("spikeline.stages.learned.saliency:Saliency", "Saliency"),
    "moving_segments": BuiltInStage("spikeline.stages.tracking.moving_segments:MovingSegments", "MovingSegments"),
    "track": BuiltInStage("spikeline.stages.tracking.track:Track", "Track"),
    "accurate_saliency": BuiltInStage(
        "spikeline.stages.learned.accurate_saliency:AccurateSaliency", "AccurateSaliency"
    ),
}


def get_stored_name(stage_class: type) -> str | None:
    """Return the name of a built-in stage in fingerprints, or None if `stage_class` is not built in."""
    target = f"{stage_class.__module__}:{stage_class.__qualname__}"
    return next((stage.stored_name for stage in BUILT_IN_STAGES.values() if stage.target == target), None)


def get_registered_stages() -> dict[str, str]:
    """Return `module:Class` by stage type, including installed plug-ins, which cannot replace a built-in stage."""
    from importlib.metadata import entry_points

    targets = {name: stage.target for name, stage in BUILT_IN_STAGES.items()}
    plugin_targets = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    return targets | {name: target for name, target in plugin_targets.items() if name not in targets}


def find_stage(name: str, base_directory: Path) -> type[Stage]:
    """Import and return a stage class.

    Args:
        name: A registered stage type, `module:Name` or `file.py:Name`.
        base_directory: Where a relative file is resolved. It is also searched for a module that is not installed.

    Raises:
        UnknownNameError: The type is not registered, or the module has no stage of that name.
        ConfigError: The module cannot be imported.
    """
    if name.endswith(".py"):
        raise ConfigError(f"add the name of the stage to the file: {name}:Name")
    if ":" in name:
        target = name
    elif name in BUILT_IN_STAGES:  # avoids scanning the entry points, which is slow
        target = BUILT_IN_STAGES[name].target
    elif name in (registered_targets := get_registered_stages()):
        target = registered_targets[name]
    else:
        raise make_unknown_name_error("stage type", name, registered_targets)
    module_name, _, class_name = target.rpartition(":")
    try:
        module = (
            import_stage_module(module_name, base_directory) if ":" in name else importlib.import_module(module_name)
        )
    except SpikelineError:
        raise
    except PydanticUserError as error:
        reason = error.message.partition(". ")[0]
        raise ConfigError(f"cannot load {module_name}: {reason}; write `name: type = value`") from None
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load {module_name}:\n{format_user_traceback(error)}") from None
    classes = {
        key: value for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, Stage)
    }
    if class_name not in classes:
        defined_names = (key for key, value in classes.items() if value.__module__ == module.__name__)
        raise make_unknown_name_error(f"stage in {module_name}:", class_name, defined_names)
    return classes[class_name]


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, starting at the first frame outside spikeline and the import machinery."""
    exception = traceback.TracebackException.from_exception(error)
    internal_paths = (f"{Path(__file__).parents[1]}/", "importlib", "contextlib")
    while exception.stack and any(path in exception.stack[0].filename for path in internal_paths):
        del exception.stack[0]
    return "".join(exception.format()).rstrip()
