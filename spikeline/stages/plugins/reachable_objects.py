"""Follows a stage's classes and functions to the values that they read."""

from __future__ import annotations

import contextlib
import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from pydantic_core import PydanticUndefined

from spikeline.stages.base import Stage
from spikeline.stages.function_stage import FunctionStage
from spikeline.stages.plugins.importer import is_installed, is_user_module
from spikeline.stages.plugins.value_digest import OpaqueValueError, ValueHasher, is_code

# A stage's declarations, such as `inputs` and `output`. `function` is a function stage's code.
_DECLARATIONS = (Stage.__class_vars__ | FunctionStage.__class_vars__ | {"model_config"}) - {"function"}
_GENERATED_MEMBERS = frozenset({"_abc_impl", "__annotate__", "__annotate_func__", "__hash__"})
_DYNAMIC_LOOKUPS = frozenset({"eval", "exec", "globals", "__import__"})


@dataclass(frozen=True)
class Binding:
    name: str  # `NAME` of a global, `Class.attribute`, or `function.variable` of a default or a closure
    value: Any
    is_declaration: bool = False


class ReachableObjects:
    """The user's code that a stage can reach, and the variables that it reads. Installed libraries are not entered.

    Attributes:
        functions: The user's functions, in a reproducible order. It grows as values that hold functions are hashed.
        modules: The user's modules that those functions name.
    """

    def __init__(self, stage: type) -> None:
        self.functions: list[FunctionType] = []
        self.modules: list[ModuleType] = []
        self.hash_value = ValueHasher(self._register_code).hash_value
        self._package = stage.__module__.partition(".")[0]  # traversed even if it is an installed plug-in
        self._bindings: list[Binding] = []
        self._descriptions: dict[int, tuple[object, str]] = {}
        self._register_code(stage)

    def iterate_bindings(self) -> Iterator[Binding]:
        """Yield each variable, including those that calls of `hash_value` find during the iteration."""
        yield from self._bindings

    def describe_bytecode(self) -> list[Any]:
        """Return the bytecode of `functions` as JSON data, without file names and line numbers.

        Raises:
            OpaqueValueError: A function looks up names, or imports a user's module, at run time.
        """
        return [self._describe_code_object(function.__code__) for function in self.functions]

    def _describe_code_object(self, code: CodeType) -> list[Any]:
        for instruction in dis.get_instructions(code):
            is_lookup = instruction.opname == "LOAD_GLOBAL" and instruction.argval in _DYNAMIC_LOOKUPS
            if is_lookup or (instruction.opname == "IMPORT_NAME" and not _is_installed_module(instruction.argval)):
                raise OpaqueValueError(f"{instruction.argval} in {code.co_qualname}")
        constants = [
            self._describe_code_object(constant) if isinstance(constant, CodeType) else self.hash_value(constant)
            for constant in code.co_consts
        ]
        signature = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags]
        names = [code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
        return [code.co_code.hex(), code.co_exceptiontable.hex(), signature, names, constants]

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in (self._package, "__main__") or package not in sys.modules:
            return True
        return is_user_module(sys.modules.get(name, sys.modules[package]))

    def _register_code(self, code: Any) -> str:
        if id(code) not in self._descriptions:
            self._descriptions[id(code)] = code, f"#{len(self._descriptions)}"  # distinguishes lambdas
            self._descriptions[id(code)] = code, self._visit_code(code) or self._descriptions[id(code)][1]
        return self._descriptions[id(code)][1]

    def _visit_code(self, code: Any) -> str | None:
        """Collect the bindings of `code`. Return its qualified name if it belongs to a library."""
        if isinstance(code, ModuleType):
            self.modules += [code] if self._is_user_module(code.__name__) else []
            return code.__name__
        if isinstance(code, type):
            if not self._is_user_module(code.__module__):
                return f"{code.__module__}.{code.__qualname__}"
            self._visit_class(code)
        elif isinstance(code, FunctionType) and self._is_user_module(code.__globals__.get("__name__", "")):
            self._visit_function(code)
        elif "__wrapped__" in vars(code):
            return f"wrapped {self._register_code(code.__wrapped__)}"
        else:
            self._visit_closure(code)  # a library's factory may have been given the user's data
            return f"{code.__module__}.{code.__qualname__}"
        return None

    def _visit_class(self, cls: type) -> None:
        is_stage = issubclass(cls, Stage)
        for base in cls.__bases__:
            self._add_binding(f"{cls.__qualname__}.{base.__name__}", base)
        members = dict(vars(cls))
        for name, attribute in members.get("__private_attributes__", {}).items():  # pydantic moves these
            is_inherited = any(
                getattr(base, "__private_attributes__", {}).get(name) is attribute for base in cls.__bases__
            )
            if not is_inherited and (attribute.default_factory or attribute.default is not PydanticUndefined):
                members[name] = attribute.default_factory or attribute.default
        for name, member in members.items():
            if isinstance(member, property | cached_property):
                member = member.fget if isinstance(member, property) else member.func
            elif isinstance(member, staticmethod | classmethod):
                member = member.__func__
            is_method = is_code(member) and not isinstance(member, type)
            is_special = name.startswith("__") and name.endswith("__") and not is_method
            is_slot = isinstance(member, GetSetDescriptorType | MemberDescriptorType)
            if not (is_special or is_slot or name in _GENERATED_MEMBERS):
                is_declaration = is_stage and name in _DECLARATIONS
                self._add_binding(f"{cls.__qualname__}.{name}", member, is_declaration=is_declaration)

    def _visit_function(self, function: FunctionType) -> None:
        self.functions.append(function)
        code = function.__code__
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, default in (defaults | (function.__kwdefaults__ or {})).items():
            self._add_binding(f"{function.__qualname__}.{name}", default)
        self._visit_closure(function)
        global_names, attribute_names = _find_names(code)
        namespaces = [(function.__globals__, global_names)]
        visited: set[ModuleType] = set()
        for namespace, names in namespaces:  # the list grows, so that `helper.GAIN` is followed
            for name in sorted(names & namespace.keys()):
                if not (name.startswith("__") and name.endswith("__")):
                    self._add_binding(name, value := namespace[name])
                    if isinstance(value, ModuleType) and value not in visited and self._is_user_package(value):
                        visited.add(value)
                        namespaces.append((vars(value), attribute_names))

    def _is_user_package(self, module: ModuleType) -> bool:
        paths = [Path(path) for path in vars(module).get("__path__", ())]  # a namespace package has no file
        is_namespace = not vars(module).get("__file__") and bool(paths) and not any(map(is_installed, paths))
        return is_namespace or self._is_user_module(module.__name__)

    def _visit_closure(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                self._add_binding(f"{function.__qualname__}.{name}", cell.cell_contents)

    def _add_binding(self, name: str, value: Any, *, is_declaration: bool = False) -> None:
        self._bindings.append(Binding(name, value, is_declaration))
        if is_code(value):
            self._register_code(value)


def _find_names(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that `code` and its nested functions read, and all the names that they use."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    global_names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in loads}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = _find_names(constant)
            global_names |= inner_globals
            all_names |= inner_names
    return global_names, all_names


def _is_installed_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "spikeline" or package in sys.stdlib_module_names:
        return True
    spec = find_spec(package) if package not in ("", "__main__") else None
    return bool(spec and spec.origin and is_installed(Path(spec.origin)))
