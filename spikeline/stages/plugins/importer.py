"""Imports the modules of user-defined stages, and reloads them after an edit, so that fingerprints match the code."""

from __future__ import annotations

import hashlib
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import psutil

from spikeline.errors import ConfigError


class _ImportRecord(NamedTuple):
    search_directory: Path
    source: bytes  # at the time of the import


_import_records: dict[str, _ImportRecord] = {}  # by module name
_expired_names: set[str] = set()  # the recorded modules to import again at their next use


def import_stage_module(name_or_path: str, base_directory: Path) -> ModuleType:
    """Import a user's module, or import it again if it or a module from the same directory has been edited.

    Args:
        name_or_path: A module name, or a path that ends in ".py". A file can import modules from its own directory.
        base_directory: Where a relative path is resolved. For a module name, it is appended to `sys.path` during the
            import.
    """
    file = (base_directory / os.path.expanduser(name_or_path)).resolve() if name_or_path.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"{file} does not exist")
    search_directory = file.parent if file else base_directory.resolve()
    _unload_stale_modules(search_directory)
    previous_names, previous_path, previous_bytecode_flag = set(sys.modules), sys.path[:], sys.dont_write_bytecode
    sys.path.append(str(search_directory))
    sys.dont_write_bytecode = True  # cached bytecode misses an edit that keeps a file's size within the same second
    try:
        importlib.invalidate_caches()
        return _import_file(file) if file else importlib.import_module(name_or_path)
    finally:
        sys.path[:], sys.dont_write_bytecode = previous_path, previous_bytecode_flag
        for name in sys.modules.keys() - previous_names:
            module_path = _get_module_path(sys.modules[name])
            if is_user_module(sys.modules[name]) and module_path.is_relative_to(search_directory):
                _import_records[name] = _ImportRecord(search_directory, module_path.read_bytes())


def is_user_module(module: ModuleType) -> bool:
    """Return whether `module` is a Python file that is neither installed nor part of spikeline."""
    file = _get_module_path(module)
    return file.suffix == ".py" and not is_installed(file) and module.__name__.partition(".")[0] != "spikeline"


def is_installed(path: Path) -> bool:
    """Return whether `path` is in the standard library or in one of this interpreter's site directories."""
    return any(map(path.is_relative_to, _get_install_directories()))


def expire_modules(modules: Iterable[ModuleType]) -> None:
    """Make `import_stage_module` import `modules` again, because they hold values from files that may change."""
    _expired_names.update(module.__name__ for module in modules if module.__name__ in _import_records)


@cache
def _get_install_directories() -> frozenset[str]:
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    directories += [*site.getsitepackages(), site.getusersitepackages()]
    # An environment that is layered on this one by PYTHONPATH or a .pth file is known by its installers' records.
    directories += [entry for entry in sys.path if entry and any(Path(entry).glob("*.dist-info/RECORD"))]
    return frozenset([*directories, *map(os.path.realpath, directories)])


def get_loaded_source(module: ModuleType) -> bytes | None:
    """Return the source from which `module` was loaded, or None if its file is missing or may have changed since."""
    if module.__name__ in _import_records:
        return _import_records[module.__name__].source
    file = _get_module_path(module)
    tolerance_seconds = 1  # the process start time is relative to a boot time that is rounded to whole seconds
    is_modified = not file.is_file() or file.stat().st_mtime > psutil.Process().create_time() + tolerance_seconds
    return None if is_modified else file.read_bytes()


def _get_module_path(module: ModuleType) -> Path:
    return Path(str(getattr(module, "__dict__", {}).get("__file__")))


def _import_file(file: Path) -> ModuleType:
    name = f"spikeline_stage_{hashlib.sha256(bytes(file)).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _unload_stale_modules(search_directory: Path) -> None:
    """Unload all modules of a directory if one is edited, expired, or shadowed from `search_directory`."""

    def is_stale(name: str) -> bool:
        directory, source = _import_records[name]
        file = _get_module_path(sys.modules[name]) if name in sys.modules else None
        has_same_name = (search_directory / f"{name}.py").exists() or (search_directory / name).is_dir()
        is_shadowed = directory != search_directory and has_same_name
        return is_shadowed or name in _expired_names or not file or not file.is_file() or file.read_bytes() != source

    stale_directories = {record.search_directory for name, record in _import_records.items() if is_stale(name)}
    for name in [name for name, record in _import_records.items() if record.search_directory in stale_directories]:
        del _import_records[name]
        _expired_names.discard(name)
        sys.modules.pop(name, None)
