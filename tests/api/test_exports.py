"""The public names, and their correspondence with the commands."""

import inspect
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest

import spikeline
from spikeline import errors
from spikeline.cli.main import app
from spikeline.storage.readers.options import ReaderOptions

COMMANDS = {command.name: command.callback for command in app.registered_commands}


def test_dir_lists_public_names_without_importing_them():
    script = """
import sys, spikeline
assert {"run", "open_run", "inspect", "ClipDataset", "IMAGE", "UnfinishedWarning"} <= set(dir(spikeline))
assert [name for name in sys.modules if name.startswith(("spikeline.", "numpy"))] == []
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_resolves_and_none_is_a_module():
    assert [name for name in spikeline.__all__ if inspect.ismodule(getattr(spikeline, name))] == []


def test_every_error_class_is_exported():
    names = {name for name, value in vars(errors).items() if isinstance(value, type) and issubclass(value, Exception)}
    assert "SpikelineError" in names
    assert names <= set(spikeline.__all__)


def test_version_matches_project_metadata():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert spikeline.__version__ == project["version"]


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"stages"}))
def test_every_command_option_is_a_keyword_with_the_same_default(name):
    parameters = dict(inspect.signature(getattr(spikeline, name)).parameters)
    if "options" in parameters:  # passed on to `run`
        parameters = dict(inspect.signature(spikeline.run).parameters) | parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    if "reader_options" in parameters:
        defaults |= {field.name: field.default for field in fields(ReaderOptions)}
    expected = {key: parameter.default for key, parameter in inspect.signature(COMMANDS[name]).parameters.items()}
    expected.pop("mermaid", None)  # an attribute of the result
    if name == "calibrate":  # the flag `--scene` and its positional arguments are the one keyword `scene`
        expected["scene"] = expected.pop("recordings")
    if name == "view":  # the stores are positional arguments
        expected["store"] = expected.pop("stores")
    assert {key: defaults[key] for key in expected} == expected
