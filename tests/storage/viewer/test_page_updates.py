"""The page while a run writes the store, and while the server or the store fails."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.storage.viewer.page_actions import (
    BLANK,
    BROWSER_GROUP,
    click_pixel,
    get_canvas,
    get_image_color,
    open_viewer,
    read_color,
    save_frame,
    submit_value,
    to_gray,
    wait_for_color,
    wait_for_readout,
)
from tests.support.port_forwarder import PortForwarder
from tests.support.recordings import FRAME_SIZE, compute_reference_tfp, make_spikes, write_dat
from tests.support.services import start_s3_server, wait_until
from tests.support.stores import OUTPUT_VALUES, commit_items, create_output, write_output

pytestmark = BROWSER_GROUP

# Returns a function that makes every pending request of the page time out.
CONTROL_TIMEOUTS_SCRIPT = """() => {
    const controllers = [];
    AbortSignal.timeout = () => controllers[controllers.push(new AbortController()) - 1].signal;
    return () => controllers.forEach((controller) => controller.abort());
}"""


@pytest.fixture
def forwarder(store_url):
    with PortForwarder(store_url) as forwarder:
        yield forwarder


def test_an_unfinished_run_shows_its_newest_frame_and_keeps_a_typed_gain(page, serve, tmp_path):
    image = write_output(tmp_path, "image", range(0))
    page.goto(serve(tmp_path))
    expect(page.locator("#status")).to_have_text("Unfinished: image 0 of 12")
    submit_value(page, "[name=gain]", 3)
    commit_items(image, OUTPUT_VALUES["image"], range(4))
    wait_for_readout(page, 80)
    assert read_color(get_canvas(page, "image"), 40, 10) == get_image_color(3, 40, 10, gain=3)
    expect(page.locator("[name=gain]")).to_have_value("3")
    write_output(tmp_path, "flow", range(2))
    wait_for_readout(page, 40)  # the newest frame that both outputs have
    expect(page.locator("#panes .name")).to_have_text(["image", "flow"])
    expect(page.locator("#error")).to_be_hidden()


def test_playback_waits_for_new_commits(page, serve, tmp_path):
    image = write_output(tmp_path, "image", range(4))
    open_viewer(page, serve(tmp_path), 80)
    with page.expect_request(lambda request: "readout=20&" in request.url):
        page.click("#play")
    wait_for_readout(page, 80)
    commit_items(image, OUTPUT_VALUES["image"], range(4, 8))
    wait_for_readout(page, 160)


def test_a_growing_output_shows_its_newest_frame_until_the_user_seeks(page, serve, tmp_path):
    image = write_output(tmp_path, "image", range(4))
    series = image.record.series

    def grow_output(item_count):
        grown = replace(series, readouts=series.readouts[:item_count])
        image.record = replace(image.record, series=grown, recipe={"source.growing": "token"})
        commit_items(image, OUTPUT_VALUES["image"], range(item_count))

    grow_output(4)
    open_viewer(page, serve(tmp_path), 80)
    grow_output(7)
    wait_for_readout(page, 140)
    submit_value(page, "#readout", 40)
    grow_output(10)
    expect(page.locator("#scrub")).to_have_attribute("max", "9")
    wait_for_readout(page, 40)
    page.fill("#scrub", "9")
    grow_output(12)
    wait_for_readout(page, 240)
    expect(page.locator("#follow")).to_be_checked()


def test_a_live_ray_run_is_followed(page, serve, tmp_path, out):
    spikes = make_spikes(800)
    data, scene = write_dat(tmp_path / "clip.dat", spikes).read_bytes(), (0, 0, *FRAME_SIZE)
    arguments = ["run", "tfp", "-", "--out", out, "--size", "28x18", "--chunk", "100", "--executor", "ray"]
    with subprocess.Popen([sys.executable, "-m", "spikeline", *arguments], stdin=subprocess.PIPE, bufsize=0) as run:
        run.stdin.write(data[: len(data) // 2])
        wait_until((out / "zarr.json").exists)
        page.goto(serve(out) + "#gain=1")
        wait_until(lambda: (out / "live/image").exists() or run.poll() is not None, timeout=300)
        assert run.returncode is None
        expect(page.locator("#panes .readout")).to_have_text(re.compile(r"read-out [23]\d\d$"))
        expect(page.locator("#status")).to_have_text("The recording is growing.")
        run.stdin.write(data[len(data) // 2 :])
        expect(page.locator("#panes .readout")).to_have_text(re.compile(r"read-out [67]\d\d$"))
    assert run.returncode == 0
    wait_for_readout(page, 760)
    wait_for_color(get_canvas(page, "image"), to_gray(compute_reference_tfp(spikes)[-1, 9, 20]), 20, 9, scene=scene)
    expect(page.locator("#status")).to_be_empty()
    expect(page.locator("#error")).to_be_hidden()


def test_an_s3_store_is_followed(page, serve):
    with start_s3_server():
        image = write_output("s3://spikes/clip.zarr", "image", range(4))
        open_viewer(page, serve("s3://spikes/clip.zarr") + "#gain=2", 80)
        commit_items(image, OUTPUT_VALUES["image"], range(4, 12))
        wait_for_readout(page, 240)
        assert read_color(get_canvas(page, "image"), 40, 10) == get_image_color(11, 40, 10, gain=2)
        click_pixel(get_canvas(page, "image"), 40, 10)
        expect(page.locator("#charts figcaption")).to_have_text("image at (40, 10): 0.4 spikes per read-out")
        expect(page.locator("#error")).to_be_hidden()
        page.goto("about:blank")  # so that no request outlives the S3 settings


def test_a_forwarded_port_with_another_number_works(page, forwarder):
    open_viewer(page, forwarder.url.rstrip("/") + "#gain=2", 40)
    assert page.url.startswith(forwarder.url)  # the redirect to the trailing slash keeps the forwarded port
    assert read_color(get_canvas(page, "image"), 40, 10) == get_image_color(1, 40, 10, gain=2)
    assert save_frame(page, "image").url.startswith(forwarder.url)


def test_a_suspended_server_leaves_nothing_stale_as_current(page, forwarder):
    open_viewer(
        page,
        f"{forwarder.url}#recording=clip&gain=2&hidden=spikes&hidden=intervals&hidden=flow&hidden=saliency&hidden=boxes",
        20,
    )
    expire_timeouts = page.evaluate_handle(CONTROL_TIMEOUTS_SCRIPT)
    forwarder.suspend()
    page.evaluate("location.hash += '&readout=120&pixel=3&pixel=3'")
    expect(page.locator("#panes figure")).to_have_css("opacity", "0.25")
    expect(page.locator("#panes .readout")).to_have_text("read-out 20")
    expect(page.locator("#charts")).to_have_attribute("aria-busy", "true")
    expire_timeouts.evaluate("(expire) => expire()")
    expect(page.locator("#error")).to_have_text("The viewer's server does not respond.")
    assert read_color(get_canvas(page, "image"), 40, 10) == BLANK
    forwarder.resume()
    wait_for_color(get_canvas(page, "image"), get_image_color(5, 40, 10, gain=2), 40, 10)


def test_the_page_recovers_from_an_outage_by_itself(page, forwarder):
    open_viewer(page, f"{forwarder.url}#gain=2&pixel=3&pixel=3", 40)
    forwarder.drop_connections()
    submit_value(page, "#readout", 120)
    page.click("#auto-exposure")
    page.focus("#recording")
    wait_for_readout(page, 120)
    expect(page.locator("#error")).to_have_text("The viewer's server does not respond.")
    forwarder.resume()
    expect(page.locator("#error")).to_be_hidden()
    gain = float(page.input_value("[name=gain]"))
    wait_for_color(get_canvas(page, "image"), get_image_color(5, 40, 10, gain), 40, 10)


def test_a_read_error_replaces_the_frame_and_its_chart(page, serve, tmp_path):
    series = replace(write_output(tmp_path, "image").record.series, readouts=range(20, 8020, 20), height=4, width=4)
    commit_items(create_output(tmp_path, "long", series, items_per_chunk=100), np.full((400, 4, 4), 0.5), range(400))
    open_viewer(page, serve(tmp_path) + "#gain=1&hidden=image&pixel=1&pixel=1", 20)
    expect(page.locator("#charts figcaption")).to_have_text("long at (1, 1): 0.5 spikes per read-out")
    (tmp_path / "clip/long/image/c.3.0.0").write_bytes(b"corrupt")
    submit_value(page, "#readout", 7000)
    expect(page.locator("#error")).to_contain_text("c.3.0.0 is truncated")
    expect(page.locator("#charts figcaption")).to_have_text("long at (1, 1): cannot be read")
    wait_for_color(get_canvas(page, "long"), BLANK, 3, 3, scene=(0, 0, 4, 4))
    submit_value(page, "#readout", 100)
    wait_for_color(get_canvas(page, "long"), to_gray(0.5), 3, 3, scene=(0, 0, 4, 4))
    expect(page.locator("#error")).to_be_hidden()
