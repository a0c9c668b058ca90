"""Hashes the code of a user-defined stage, and finds the modules that must be sent with it to a cluster."""

from __future__ import annotations

import ast
import logging
import secrets
import sys
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from spikeline.core.hashing import hash_json
from spikeline.stages.plugins.importer import expire_modules, get_loaded_source, is_user_module
from spikeline.stages.plugins.reachable_objects import Binding, ReachableObjects
from spikeline.stages.plugins.source_constants import find_constants, find_mutated_names
from spikeline.stages.plugins.value_digest import OpaqueValueError, is_code
from spikeline.stages.registry import get_stored_name

_logger = logging.getLogger("spikeline")


def get_code_identity(stage: type) -> str:
    """Identify the code of a stage, with the values that it reads from its modules.

    Args:
        stage: The stage's class.

    Returns:
        For a built-in stage, its stored name. Otherwise its name and a digest, which other stages in the same file do
        not affect. The digest is random if the stage reads a value whose content cannot be digest.
    """
    if stored_name := get_stored_name(stage):
        return stored_name
    stage_module, modules = sys.modules.get(stage.__module__), find_user_modules(stage)
    stage_source = get_loaded_source(stage_module) if stage_module else None
    other_sources = [get_loaded_source(module) for module in modules if module is not stage_module]
    try:
        if stage_source is None or None in other_sources or "<locals>" in stage.__qualname__:
            return f"{stage.__name__} {hash_json(_describe_objects(stage))}"
        trees = [ast.parse(source) for source in (stage_source, *other_sources) if source]
        values = _hash_loaded_values(stage, trees)
    except (OpaqueValueError, RecursionError) as error:
        _logger.warning("%s counts as changed in every run, since this cannot be digest: %s", stage.__name__, error)
        return f"{stage.__name__} {secrets.token_hex(16)}"
    parts = [
        _select_used_statements(trees[0], stage.__qualname__.partition(".")[0]),
        sorted(map(ast.unparse, trees[1:])),
    ]
    if values:  # otherwise stored identities, which have no third part, stay valid
        parts.append(values)
        expire_modules(modules)
    return f"{stage.__name__} {hash_json(parts)}"


def _describe_objects(stage: type) -> list[Any]:
    """Describe a stage that has no source file, as in a notebook, by its bytecode and the values that it reads."""
    reachable = ReachableObjects(stage)
    values = [_hash_binding(reachable, binding) for binding in reachable.iterate_bindings()]
    sources = [get_loaded_source(module) for module in reachable.modules]
    return [values, reachable.describe_bytecode(), [ast.unparse(ast.parse(source)) for source in sources if source]]


def _hash_loaded_values(stage: type, trees: list[ast.Module]) -> list[str]:
    """Return the digests of the values that the stage reads, except those that the source in `trees` determines."""
    reachable = ReachableObjects(stage)
    constants = [find_constants(tree) for tree in trees]
    # A literal that the stage's own functions change is a cache, which a run in this process would have filled.
    function_names = {function.__code__.co_name for function in reachable.functions}
    definitions = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    caches = {name for node in definitions if node.name in function_names for name in find_mutated_names(node)}
    values = []
    for binding in reachable.iterate_bindings():
        literals = [scope[binding.name] for scope in constants if binding.name in scope]
        is_cache = bool(literals) and binding.name in caches
        is_literal = any(literal is binding.value for literal in literals)
        if binding.is_declaration or is_cache or is_literal or _is_definition(binding):
            continue
        digest = _hash_binding(reachable, binding)
        if digest not in (_hash_binding(reachable, Binding(binding.name, literal)) for literal in literals):
            values.append(digest)
    return sorted(set(values))


def _is_definition(binding: Binding) -> bool:
    """Return whether the source determines the value: a module, or a function or class bound to its own name."""
    if not is_code(binding.value):
        return False
    own_name = getattr(binding.value, "__name__", None)
    return isinstance(binding.value, ModuleType) or "." in binding.name or own_name in (binding.name, "<lambda>")


def _hash_binding(reachable: ReachableObjects, binding: Binding) -> str:
    try:
        return f"{binding.name} {reachable.hash_value(binding.value)}"
    except OpaqueValueError as error:
        raise OpaqueValueError(f"{binding.name}, which holds a {error}; load it in `setup`") from None


def find_user_modules(stage: type) -> list[ModuleType]:
    """Return the module of the class `stage` and its transitive imports, excluding installed modules."""
    modules: list[ModuleType] = []
    pending = [sys.modules.get(stage.__module__)]
    while pending:
        module = pending.pop()
        if module and module not in modules and is_user_module(module):
            modules.append(module)
            pending += [sys.modules.get(name) for name in _list_imported_names(module)]
            defining_module_names = (
                getattr(value, "__module__", None) for value in vars(module).values() if callable(value)
            )
            pending += [sys.modules.get(name) for name in defining_module_names if isinstance(name, str)]
            pending += [value for value in vars(module).values() if isinstance(value, ModuleType)]
    return modules


def _list_imported_names(module: ModuleType) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(get_loaded_source(module) or "")):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(resolve_name("." * node.level + (node.module or ""), module.__package__))
    return names


def _select_used_statements(tree: ast.Module, name: str) -> list[str]:
    """Return the source of the top-level statements that can affect the stage called `name`.

    The `__main__` block is excluded, and so are the functions and classes that the stage never references.
    """
    body = [node for node in tree.body if not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test))]
    used = [node for node in body if not _is_pure_definition(node) or getattr(node, "name", None) == name]
    for statement in used:  # the list grows during the iteration
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        used += [node for node in body if getattr(node, "name", None) in names and node not in used]
    # The `__main__` block is included if it defines the stage, or sets a global that the stage reads.
    read_names = {node.id for statement in used for node in ast.walk(statement) if isinstance(node, ast.Name)} | {name}
    used += [node for node in tree.body if node not in body and _find_bound_names(node) & read_names]
    return [ast.unparse(node) for node in tree.body if node in used]


def _is_pure_definition(node: ast.stmt) -> bool:
    """Return whether `node` defines a function or a class that has no effect unless it is referenced.

    A decorator other than `stage` may have side effects, such as adding the function to a registry.
    """
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        return False
    return all(
        ast.unparse(decorator).removeprefix("spikeline.").startswith("stage(") for decorator in node.decorator_list
    )


def _find_bound_names(block: ast.AST) -> set[str]:
    stored = {node.id for node in ast.walk(block) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.name for node in ast.walk(block) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
