import os

import pytest

from tests.support.toy_stages import CALL_LOG_VARIABLE


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Returns the toy stages' calls since it was last asked, as (stage, first read-out, last read-out)."""
    file = tmp_path / "calls.log"
    monkeypatch.setenv(CALL_LOG_VARIABLE, str(file))

    def pop_calls():
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return [(name, int(first), int(last)) for name, first, last in map(str.split, lines)]

    return pop_calls


@pytest.fixture
def skip_fsync(monkeypatch):
    """For tests that commit hundreds of times, and do not depend on durability."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
