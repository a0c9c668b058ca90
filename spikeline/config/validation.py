"""Validates settings against a pydantic model, and converts pydantic's errors to messages."""

from __future__ import annotations

from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from spikeline.config.yaml_loader import KeyPath
from spikeline.errors import ConfigError, make_unknown_name_error


@dataclass(frozen=True)
class FieldError:
    """One validation error.

    Attributes:
        path: The keys that lead to the invalid value. It is empty if a validator of the whole model failed.
        reason: What is wrong with the value.
        error_type: Pydantic's identifier of the error, such as "missing".
    """

    path: KeyPath
    reason: str
    error_type: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path))}: {self.reason}" if self.path else self.reason


def validate_model[Model: BaseModel](model: type[Model], fields: object, message_prefix: str) -> Model:
    """Return an instance of `model` with the values in `fields`.

    Raises:
        ConfigError: A value is invalid. The message is `message_prefix`, followed by the first error.
    """
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first_error = list_field_errors(model, error)[0]
        raise ConfigError(f"{message_prefix}: {first_error}" if message_prefix else str(first_error)) from None


def list_field_errors(model: type[BaseModel], error: ValidationError, key_noun: str = "key") -> list[FieldError]:
    """Describe each error that pydantic reported. For an unknown key, suggest the nearest valid one.

    Args:
        model: The model that was validated.
        error: The exception that its validation raised.
        key_noun: What the messages call a key, such as "parameter".
    """
    field_errors = []
    for details in error.errors():
        path = tuple(key for key in details["loc"] if key != "[key]")  # pydantic appends "[key]" for an invalid key
        field_errors.append(FieldError(path, _format_reason(model, path, details, key_noun), details["type"]))
    return field_errors


def _format_reason(model: type[BaseModel], path: KeyPath, details: ErrorDetails, key_noun: str) -> str:
    value = details["input"]
    if details["type"] == "extra_forbidden" and (parent_model := _find_nested_model(model, path[:-1])):
        return str(make_unknown_name_error(key_noun, str(path[-1]), _get_field_annotations(parent_model)))
    if details["type"] == "missing":
        return f"the {key_noun} {path[-1]!r} is missing"
    if details["type"] == "list_type":
        return f"expected a list, in brackets: [{value!s:.60}]"
    message = details["msg"].removeprefix("Value error, ")
    return f"{message} (got {value!r:.60})" if path else message


def _find_nested_model(annotation: Any, path: KeyPath) -> type[BaseModel] | None:
    """Return the model that validates the value at `path` within a value of the type `annotation`, if there is one."""
    origin = get_origin(annotation)
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return (
            _find_nested_model(_get_field_annotations(annotation).get(str(path[0])), path[1:]) if path else annotation
        )
    remaining_path = path if origin in (Annotated, Union, UnionType) else path[1:]  # a container consumes one key
    return next(filter(None, (_find_nested_model(argument, remaining_path) for argument in get_args(annotation))), None)


def _get_field_annotations(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}
