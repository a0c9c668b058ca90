import json
import socket
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest

import spikeline
from tests.support.recordings import run_pipeline


def test_viewer_serves_in_the_background_until_closed(clip, out):
    run_pipeline("tfp", clip, out)
    with spikeline.view(out) as viewer:
        with build_opener(ProxyHandler({})).open(f"{viewer.url}api/recordings", timeout=60) as response:
            assert json.load(response)["recordings"] == ["clip"]
        assert viewer.url in repr(viewer)
        assert viewer.url in viewer._repr_html_()
    viewer.close()
    assert "closed" in repr(viewer)
    socket.create_server(("127.0.0.1", urlsplit(viewer.url).port)).close()  # the port is free again


def test_viewer_can_be_closed_before_it_has_started(clip, out):
    run_pipeline("tfp", clip, out)
    viewer = spikeline.view(out)
    viewer.close()
    assert "closed" in repr(viewer)


def test_invalid_store_or_port_raises_in_the_caller(out):
    with pytest.raises(spikeline.SpikelineError, match="does not exist"):
        spikeline.view(out)
    with pytest.raises(spikeline.ParameterError, match="`port` must be from 0 to 65535"):
        spikeline.view(out, port=70000)
