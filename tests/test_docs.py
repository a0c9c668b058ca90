"""Checks the manual and the examples: their code blocks, their links, and the source paths that they name.

A page's `sh` and `python` blocks run in order, in a directory that holds car.dat. A block whose first line is a
comment with a file name is saved as that file instead.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.recordings import run_command

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "spikeline"
RUNNABLE_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
ALL_PAGES = [*RUNNABLE_PAGES, ROOT / "CHANGELOG.md", *sorted([*ROOT.glob("docs/*/*.md"), *PACKAGE.rglob("*.md")])]
SOURCE_DIRECTORIES = {"spikeline", "benchmarks", "tests", "docs", "examples"}
SOURCE_DIRECTORIES |= {file.parent.name for file in PACKAGE.glob("*/__init__.py")}


def find_code_blocks(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def find_anchors(page):
    """Return the anchors that GitHub gives the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    return broken_links


def find_stale_source_references(page):
    """Return each `path` or `path:Name` in `page` that is neither in the repository nor in the package."""
    stale_references = []
    for match in re.finditer(r"(?<![\w./-])((?:\w+/)+[\w-]*(?:\.\w+)?)(?::(\w+(?:\.\w+)*))?", page.read_text()):
        path, names = Path(match[1]), match[2].split(".") if match[2] else []
        is_placeholder = any(part.isupper() for part in path.parts)
        if is_placeholder or not (path.parts[0] in SOURCE_DIRECTORIES or path.suffix == ".py"):
            continue
        source = next((base / path for base in (ROOT, PACKAGE) if (base / path).exists()), None)
        if not source or not all(re.search(rf"(class |def |self\.){name}\b", source.read_text()) for name in names):
            stale_references.append(match[0])
    return stale_references


def get_page_id(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def recording_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("car")
    run_command("simulate", "scene", "--length", 121, "--out", directory / "car.dat", check=True)
    return directory


def write_plugin_metadata(directory):
    """Write the dist-info that pip would install, without changing the environment."""
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    dist_info = directory / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    (dist_info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))


@pytest.mark.parametrize("page", [page for page in RUNNABLE_PAGES if find_code_blocks(page)], ids=get_page_id)
def test_code_blocks_run(page, recording_directory, tmp_path):
    shutil.copytree(recording_directory, tmp_path, dirs_exist_ok=True)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if page.is_relative_to(ROOT / "examples"):
        shutil.copytree(page.parent, tmp_path, dirs_exist_ok=True)
        if (tmp_path / "pyproject.toml").exists():
            write_plugin_metadata(tmp_path)
            environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
    statements = []
    for language, text in find_code_blocks(page):
        if file_name := re.match(r"# ([\w-]+\.(py|yaml))\n", text):
            (tmp_path / file_name[1]).write_text(text)
        elif language == "python":
            statements.append(text)
        elif language == "sh":
            statements.append(f"__import__('subprocess').check_call({['bash', '-ec', text]})")
    command = [sys.executable, "-c", "\n".join(statements)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_link_targets_and_anchors_exist(page):
    assert find_broken_links(page) == []


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_source_references_exist(page):
    assert find_stale_source_references(page) == []


def test_checks_report_broken_links_and_stale_references(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`, too\n[a](#a-title-too) [b](page.md#absent) [c](absent.md)\n"
        "`stages/base.py:Stage.run` `stages/base.py:Absent` `spikeline/absent.py` `spikeline/NAME/task.py`\n"
    )
    assert find_broken_links(page) == ["page.md#absent", "absent.md"]
    assert find_stale_source_references(page) == ["stages/base.py:Absent", "spikeline/absent.py"]
