"""Finds the values that a module's source determines. The source hash covers them, so they are not hashed again."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from spikeline.stages.plugins.importer import is_user_module

_CONSTANT_NODES = (
    *(ast.Constant, ast.Name, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp),
    *(ast.operator, ast.unaryop, ast.expr_context),
)
_MUTATING_METHODS = frozenset({"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"})


def find_constants(tree: ast.Module) -> dict[str, Any]:
    """Evaluate the literals of a module, and the arithmetic on them.

    Args:
        tree: The module's source.

    Returns:
        Values by `NAME`, `Class.attribute` or `function.parameter`. They include names imported from installed modules.
    """
    constants: dict[str, Any] = {}
    for name, expression in _iterate_bindings(tree.body, ""):
        if all(isinstance(node, _CONSTANT_NODES) for node in ast.walk(expression)):
            with contextlib.suppress(NameError, TypeError, ArithmeticError):
                code = compile(ast.Expression(expression), "<constant>", "eval")
                constants[name] = eval(code, {"__builtins__": {}}, constants)  # the module has already been executed
    for node in tree.body:
        module = sys.modules.get(node.module or "") if isinstance(node, ast.ImportFrom) and not node.level else None
        if isinstance(node, ast.ImportFrom) and module and not is_user_module(module):
            constants |= {
                alias.asname or alias.name: getattr(module, alias.name)
                for alias in node.names
                if hasattr(module, alias.name)
            }
    return constants


def find_mutated_names(function: ast.AST) -> set[str]:
    """Return the names that `function` rebinds with `global`, or whose containers it changes."""
    names = set()
    for node in ast.walk(function):
        match node:
            case ast.Global(names=declared):
                names.update(declared)
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id=name), attr=method) if method in _MUTATING_METHODS:
                names.add(name)
    return names


def _iterate_bindings(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.expr]]:
    for statement in body:
        match statement:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    is_unpacking = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
                    pairs = zip(target.elts, value.elts, strict=False) if is_unpacking else [(target, value)]  # type: ignore[attr-defined]
                    yield from ((prefix + name.id, item) for name, item in pairs if isinstance(name, ast.Name))
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                yield prefix + name, value
            case ast.ClassDef(name=name, body=members):
                yield from _iterate_bindings(members, f"{prefix}{name}.")
            case ast.FunctionDef(name=name, args=signature):
                positional = reversed([*signature.posonlyargs, *signature.args])
                defaults = [
                    *zip(positional, reversed(signature.defaults), strict=False),
                    *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
                ]
                yield from ((f"{prefix}{name}.{parameter.arg}", default) for parameter, default in defaults if default)
