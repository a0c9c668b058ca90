import http.client
import io
import json
import os
import signal
import subprocess
import sys
from urllib.parse import urlencode, urlsplit
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
from PIL import Image

import spikeline
from spikeline.core.range_set import RangeSet
from spikeline.core.series import IMAGE, Series
from tests.support.stores import OUTPUT_VALUES, commit_items, create_output, write_output, write_store


def send_request(url, path, headers=(), **query):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("GET", f"{urlsplit(url).path.rstrip('/')}{path}?{urlencode(query)}", headers=dict(headers))
    with connection.getresponse() as response:
        result = response.status, response.read()
    connection.close()
    return result


def request_json(url, path, **query):
    status, body = send_request(url, path, **query)
    assert status == 200, body
    return json.loads(body)


def list_labels(url, recording="clip"):
    return [output["name"] for output in request_json(url, "/api/outputs", recording=recording)]


def test_frames_equal_exported_frames(store, serve, tmp_path):
    url = serve(store)
    for name in ("spikes", "intervals", "image", "flow", "saliency"):
        exposure = {"gain": 2, "gamma": 1.5, "max_flow": 3}
        spikeline.export(store, name, tmp_path / f"{name}.png", start=60, stop=61, **exposure)
        result = send_request(
            url, "/api/frame", recording="clip", output=name, readout=60, background="image", **exposure
        )
        assert result == (200, (tmp_path / f"{name}.png").read_bytes())


def test_trace_contains_only_committed_items(tmp_path, serve):
    write_output(tmp_path, "flow", range(2), range(6, 8))
    trace = request_json(serve(tmp_path), "/api/trace", recording="clip", output="flow", x=9, y=30, start_item=0)
    assert trace == {"readouts": [20, 40, 140, 160], "values": OUTPUT_VALUES["flow"][[0, 1, 6, 7], 30, 9].tolist()}


def test_only_requested_chunks_are_read(tmp_path, serve):
    """Of a hundred million frames, only one chunk exists."""
    output = create_output(tmp_path, "image", Series(IMAGE, range(10**8), 4, 4), items_per_chunk=200)
    output.array.write(6 * 10**7, np.full((200, 4, 4), 32767, np.uint16))
    output.commit(RangeSet.from_ranges([range(6 * 10**7 - 200, 6 * 10**7 + 400)]), {})
    url, query = serve(tmp_path), {"recording": "clip", "output": "image"}
    status, png = send_request(url, "/api/frame", readout=6 * 10**7 + 5, **query)
    assert (status, Image.open(io.BytesIO(png)).getpixel((0, 0))) == (200, 128)
    assert request_json(url, "/api/trace", x=1, y=1, start_item=6 * 10**7, **query)["values"] == [0.5] * 100
    assert b"is missing" in send_request(url, "/api/frame", readout=6 * 10**7 - 1, **query)[1]


def test_invalid_queries_get_status_400(store, serve):
    url, image = serve(store), {"recording": "clip", "output": "image"}
    for path, query, message in [
        ("frame", image, b"readout"),
        ("frame", image | {"readout": "x"}, b"integer"),
        ("frame", image | {"readout": 0}, b"nothing committed"),
        ("frame", image | {"readout": 20, "gamma": 0}, b"gamma"),
        ("frame", image | {"readout": 20, "output": "boxes"}, b"is a table"),
        ("table-rows", image | {"readout": 20}, b"not a table"),
        ("track-boxes", image | {"readout": 20, "output": "boxes"}, b"not a table of tracks"),
        ("frame", image | {"readout": 21, "baseline": "image"}, b"nothing committed"),
        ("difference", image | {"baseline": "flow"}, b"cannot subtract flow from image"),
        ("trace", image | {"x": 51, "y": 0, "start_item": 0}, b"no pixel"),
    ]:
        status, text = send_request(url, f"/api/{path}", **query)
        assert status == 400
        assert message in text


def test_unknown_host_header_is_rejected(store, serve):
    url = serve(store)
    for path in ("/", "/api/recordings"):
        assert send_request(url, path, {"Host": "localhost:8000"})[0] == 200
        assert send_request(url, path, {"Host": "example.invalid"})[0] == 400
        assert send_request(url, path, {"Host": "localhost.example.invalid"})[0] == 400


def test_every_endpoint_needs_the_token(store, serve):
    url, other_url = urlsplit(serve(store)), urlsplit(serve(store))
    origin = f"http://{url.netloc}"
    for path in ("/", "/main.js", "/api/recordings", "/api/display-settings"):
        assert send_request(url.geturl(), path)[0] == 200
        for prefix in ("", other_url.path, url.path[:-2], "/%C3%A9"):
            assert send_request(origin + prefix, path)[0] == 403
    with urlopen(url.geturl().rstrip("/")) as response:
        assert response.url == url.geturl()
        assert (response.headers["Set-Cookie"], response.headers["Referrer-Policy"]) == (None, "no-referrer")


def test_a_name_that_is_not_utf_8_is_viewed(tmp_path, serve):
    store = write_store(tmp_path / os.fsdecode(b"\xe9.zarr"), ["image"], recording=os.fsdecode(b"caf\xe9"))
    url = serve(store)
    (name,) = json.loads(send_request(url, "/api/recordings")[1])["recordings"]
    assert name == r"caf\xe9"
    assert send_request(url, "/api/frame", recording=name, output="image", readout=20)[0] == 200
    assert send_request(url, "/api/frame", recording=name, output="image", readout=0)[0] == 400


def test_nothing_outside_the_store_is_served(tmp_path, serve):
    store, other = (write_store(tmp_path / name, ["image"]) for name in ("store", "other"))
    (store / "linked").symlink_to(other / "clip")
    (store / "clip/linked").symlink_to(other / "clip/image")
    chunk = "clip/image/image/c.0.0.0"
    (store / chunk).unlink()
    (store / chunk).symlink_to(other / chunk)
    url = serve(store)
    assert send_request(url, "/api/frame", recording="clip", output="image", readout=60)[0] == 200
    for recording, output in [
        ("../other/clip", "image"),
        (str(other / "clip"), "image"),
        ("clip", "../../other/clip/image"),
        ("linked", "image"),
        ("clip", "linked"),
        ("clip", "image"),
    ]:
        assert send_request(url, "/api/frame", recording=recording, output=output, readout=20)[0] == 400
    for path in ("/../server.py", "/%2e%2e/server.py", f"/{other}/zarr.json"):
        assert send_request(url, path)[0] == 404


def test_invalid_store_and_occupied_port_raise(store, serve, tmp_path):
    with pytest.raises(spikeline.SpikelineError, match="not a spikeline store"):
        spikeline.view(tmp_path)
    with pytest.raises(spikeline.SpikelineError, match="in use"):
        spikeline.view(store, port=urlsplit(serve(store)).port)


def test_the_command_listens_on_loopback_and_stops_cleanly(store, tmp_path):
    other = write_store(tmp_path / "b.zarr", ["flow"])
    command = [sys.executable, "-m", "spikeline", "view", other, store, "--add", f"{store}:clip/image"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert {"flow", "clip.zarr:flow", "clip.zarr:clip/image"} < set(list_labels(url))
            assert {socket.laddr.ip for socket in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_a_store_at_a_url_is_viewed_and_exported(serve, tmp_path):
    store = write_store(f"memory://{tmp_path.name}", ["image"])
    spikeline.export(store, "image", tmp_path / "a.png", stop=21, gain=1)
    result = send_request(serve(store), "/api/frame", recording="clip", output="image", readout=20)
    assert result == (200, (tmp_path / "a.png").read_bytes())


def test_other_stores_add_outputs_to_the_recording_of_the_same_name(serve, tmp_path):
    first, second, third = (write_store(tmp_path / name / "out.zarr", ["image", "saliency"]) for name in "abc")
    write_output(first, "image", recording="alone")
    url = serve(first, second, third, second)
    backgrounds = {each["name"]: each["backgrounds"] for each in request_json(url, "/api/outputs", recording="clip")}
    assert backgrounds == {
        "image": [],
        "saliency": ["image"],
        "b/out.zarr:image": [],
        "b/out.zarr:saliency": ["b/out.zarr:image"],
        "c/out.zarr:image": [],
        "c/out.zarr:saliency": ["c/out.zarr:image"],
    }
    assert list_labels(url, "alone") == ["image"]


def test_an_output_of_another_recording_must_be_named(store, serve, tmp_path):
    other = write_store(tmp_path / "b.zarr", ["image", "flow"], recording="take")
    with pytest.raises(spikeline.ParameterError, match=r"no recording of the same name.*b\.zarr:take/image"):
        spikeline.view(store, other)
    with pytest.raises(spikeline.ParameterError, match="imgae"):
        spikeline.view(store, add=f"{other}:take/imgae")
    assert list_labels(serve(store, add=f"{other}:take/image"))[-2:] == ["spikes", "b.zarr:take/image"]


def test_a_difference_equals_the_exported_one_and_has_only_common_items(serve, tmp_path):
    first = write_store(tmp_path / "a.zarr", ["image"])
    series = Series(IMAGE, range(60, 260, 40), 20, 30, offset=(10, 5))
    commit_items(create_output(tmp_path / "b.zarr", "image", series), np.full((5, 20, 30), 0.25), range(4))
    url, query = serve(first, tmp_path / "b.zarr"), {"recording": "clip", "output": "b.zarr:image", "baseline": "image"}
    description = request_json(url, "/api/difference", **query)
    assert (description["stride"], description["committed_readouts"]) == (40, [[60, 220]])
    assert description["scene_region"] == {"left": 10, "top": 5, "width": 30, "height": 20}
    trace = request_json(url, "/api/trace", x=2, y=1, start_item=0, **query)
    assert trace["values"] == pytest.approx(0.25 - OUTPUT_VALUES["image"][2:10:2, 6, 12], abs=1e-4)
    outputs = ["image", f"{tmp_path}/b.zarr:image"]
    with pytest.warns(spikeline.UnfinishedWarning):
        result = spikeline.export(first, outputs, tmp_path / "frames", difference=True)
    exposure = request_json(url, "/api/exposure", **query)
    assert exposure["max_difference"] == result.max_difference
    assert send_request(url, "/api/frame", readout=60, **query, **exposure) == (
        200,
        min(result.path.iterdir()).read_bytes(),
    )
