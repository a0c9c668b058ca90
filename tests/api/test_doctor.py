import pytest

import spikeline
from spikeline.api import diagnostics


def test_doctor_returns_and_logs_versions_and_a_cpu_speed(monkeypatch):
    monkeypatch.setattr(diagnostics, "FRAME_SIZE", (32, 24))
    logged_lines = []
    report = spikeline.doctor("cpu", log=logged_lines.append)
    assert repr(report).splitlines() == report.lines == logged_lines
    assert spikeline.__version__ in report.lines[0]
    assert float(report.lines[-1].split()[1].replace(",", "")) > 0
    assert report.lines[-1].endswith("on the CPU")


def test_unknown_device_is_rejected():
    with pytest.raises(spikeline.UnknownNameError, match="unknown device 'gpu'"):
        spikeline.doctor("gpu")
