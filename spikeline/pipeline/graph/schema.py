"""The pydantic models of a graph file, used for validation and for the JSON Schema."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from pydantic.json_schema import SkipJsonSchema

from spikeline.stages.base import Stage

MAX_STAGES = 256

type StageName = Annotated[str, StringConstraints(pattern=r"^[^\W_][\w-]{0,63}$")]
type StageClass = type[Stage]


class _GraphModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Resources(_GraphModel):
    """Dedicated workers for one stage."""

    replicas: int = Field(1, ge=1, le=1024, description="the number of workers")
    gpus: float | None = Field(
        None, ge=0, le=1, description="the fraction of a GPU for each worker; 0 runs the stage on the CPU"
    )
    cpus: int | None = Field(None, ge=1, le=256, description="the number of threads of each worker")


class StageConfig(_GraphModel):
    """One entry of `stages`."""

    type: str | SkipJsonSchema[StageClass] = Field(description="a registered name, module:Name or ./file.py:Name")
    inputs: dict[str, str] | None = Field(None, description="for each input, the STAGE or STAGE.OUTPUT that feeds it")
    params: dict[str, Any] | None = None
    resources: Resources | None = None


class GraphConfig(_GraphModel):
    """A graph of stages, and the outputs to store."""

    extends: str | None = Field(None, description="the name of a built-in graph, or a file")
    stages: dict[StageName, StageConfig] = Field(min_length=1, max_length=MAX_STAGES)
    save: list[str] = Field(min_length=1, description="the outputs to store")
