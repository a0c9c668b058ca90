"""The page's controls, on finished stores."""

import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

import spikeline
from spikeline.core.series import FLOW, IMAGE, Series
from tests.storage.viewer.page_actions import (
    BROWSER_GROUP,
    RECORD_LABELS_SCRIPT,
    click_pixel,
    get_canvas,
    get_image_color,
    open_viewer,
    read_color,
    save_frame,
    submit_value,
    wait_for_color,
    wait_for_readout,
)
from tests.support.stores import HEIGHT, READOUTS, WIDTH, commit_items, create_output, write_output, write_store

pytestmark = BROWSER_GROUP


def test_scrubbing_shows_every_kind_and_playback_loops(page, store_url):
    open_viewer(page, store_url, 40)
    expect(page.locator("#panes .name")).to_have_text(["spikes", "intervals", "image", "flow", "saliency", "boxes"])
    submit_value(page, "[name=gain]", 2)
    page.fill("#scrub", "10")
    wait_for_readout(page, 220)
    expect(page.locator("#time")).to_have_text("0.01100 s")
    expect(page.locator("#panes td")).to_have_text(["10", "0.5"])
    assert read_color(get_canvas(page, "image"), 40, 10) == get_image_color(10, 40, 10, gain=2)
    with page.expect_request(lambda request: "readout=20&" in request.url):
        page.click("#play")
    expect(page.locator("#error")).to_be_hidden()


def test_the_url_restores_the_view(page, serve, tmp_path):
    for recording in ("a", "b & c"):
        write_store(tmp_path, ["image", "flow", "saliency"], recording=recording)
    open_viewer(page, serve(tmp_path), 40)
    page.select_option("#recording", "b & c")
    page.get_by_label("flow", exact=True).uncheck()
    page.uncheck("#overlay")
    submit_value(page, "[name=gain]", 2)
    submit_value(page, "#readout", 120)
    page.click("#zoom-in")
    click_pixel(get_canvas(page, "image"), 45, 17)
    expect(page).to_have_url(re.compile("pixel=35&pixel=17"))
    page.reload()
    wait_for_readout(page, 120)
    expect(page.locator("#recording")).to_have_value("b & c")
    expect(page.locator("#panes .name")).to_have_text(["image", "saliency"])
    expect(page.locator("#overlay")).not_to_be_checked()
    expect(page.locator("#charts figcaption").first).to_contain_text("image at (35, 17)")
    assert read_color(get_canvas(page, "image"), 5, 17) == get_image_color(5, 15, 17, gain=2)

    page.evaluate("location.hash = 'recording=a&layout=wipe&right=saliency&readout=60'")  # as a pasted URL does
    wait_for_readout(page, 60)
    expect(page.locator("#panes figure")).to_have_count(1)
    expect(page.locator("#panes .name")).to_have_text(["image", "saliency"])


def test_invalid_values_in_the_url_are_ignored(page, store_url):
    open_viewer(page, f"{store_url}#readout=x&gain=0&gamma=1e9&layout=x&zoom=-1&pixel=3&center=a&left=x&step=0", 40)
    expect(page.locator("#panes .save:visible")).to_have_count(5)
    expect(page.locator("#error")).to_be_hidden()


def test_save_downloads_the_frame_at_its_own_size(page, store, store_url, tmp_path):
    open_viewer(page, f"{store_url}#readout=60&gain=2&zoom=4", 60)
    download = save_frame(page, "saliency")
    spikeline.export(store, "saliency", tmp_path / "expected.png", start=60, stop=61, gain=2)
    assert download.suggested_filename == "clip_saliency_60.png"
    assert Image.open(download.path()).size == (WIDTH, HEIGHT)
    assert download.path().read_bytes() == (tmp_path / "expected.png").read_bytes()


def test_the_flow_key_shows_the_direction_and_unit_of_motion(page, serve, tmp_path):
    flow = np.zeros((len(READOUTS), HEIGHT, WIDTH, 2))
    flow[1:, :, :25], flow[1:, :, 25:] = (-5, 0), (0, -5)  # the scene moves right, and down
    commit_items(create_output(tmp_path, "flow", Series(FLOW, READOUTS, HEIGHT, WIDTH)), flow, range(len(READOUTS)))
    open_viewer(page, serve(tmp_path), 40)  # the first item is skipped
    for direction, x, rotation in [("right", 10, "0deg"), ("down", 40, "90deg")]:
        swatch = page.locator("#flow-key").get_by_title(direction, exact=True)
        expect(swatch).to_have_css("background-color", f"rgb{tuple(read_color(get_canvas(page, 'flow'), x, 9)[:3])}")
        expect(swatch.get_by_text("→")).to_have_css("rotate", rotation)
    expect(page.locator("[name=max_flow]")).to_have_value("5")
    expect(page.locator("#flow-units")).to_have_text("pixels per 20 read-outs")
    labels = page.evaluate_handle(RECORD_LABELS_SCRIPT)
    page.keyboard.press("ArrowLeft")
    wait_for_readout(page, 20)
    assert labels.json_value()[-1]["text"] == "the first image has no flow"


def test_chart_labels_are_whole(page, serve, tmp_path):
    series = Series(IMAGE, range(10**8, 10**8 + 40, 20), HEIGHT, WIDTH)
    commit_items(create_output(tmp_path, "image", series), np.full((2, HEIGHT, WIDTH), 0.003449), range(2))
    open_viewer(page, serve(tmp_path), 10**8)
    labels = page.evaluate_handle(RECORD_LABELS_SCRIPT)
    click_pixel(get_canvas(page, "image"), 10, 10)
    expect(page.locator("#charts figcaption")).to_contain_text("0.003449")
    assert {"0.003449", "read-out 100000000"} <= {label["text"] for label in labels.json_value()}
    assert all(0 <= label["left"] < label["right"] <= label["canvasWidth"] for label in labels.json_value())


def test_charts_have_a_legend_are_centered_fit_800_pixels_and_close(page, store_url):
    open_viewer(page, f"{store_url}#readout=220", 220)
    labels = page.evaluate_handle(RECORD_LABELS_SCRIPT)
    click_pixel(get_canvas(page, "image"), 40, 10)
    captions = page.locator("#charts figcaption")
    expect(captions.nth(2)).to_have_text("image at (40, 10): 0.38 spikes per read-out")
    expect(captions.nth(3)).to_have_text("flow at (40, 10): x 3.75 y -1.75 pixels to the previous image")
    legend_colors = captions.nth(3).locator(".legend").evaluate_all("nodes => nodes.map((node) => node.style.color)")
    assert len(set(legend_colors)) == 2
    start, end, center = labels.json_value()[-3:]
    assert (start["text"], center["text"], end["text"]) == ("−220", "read-out 220", "+220")  # noqa: RUF001
    assert abs((center["left"] + center["right"]) - (start["left"] + end["right"])) < 6
    overflows = "nodes => nodes.filter((node) => node.scrollWidth > node.clientWidth).length"
    assert page.locator("html, #charts, #charts figcaption").evaluate_all(overflows) == 0
    page.click("#close-traces")
    expect(page.locator("#traces")).to_be_hidden()


def test_a_typed_gain_is_kept_on_another_recording_until_auto(page, serve, tmp_path):
    for recording in ("a", "b"):
        write_output(tmp_path, "image", recording=recording, name=f"image_{recording}")
    open_viewer(page, serve(tmp_path), 20)
    estimate = page.input_value("[name=gain]")
    submit_value(page, "[name=gain]", 3)
    page.select_option("#recording", "b")
    wait_for_color(get_canvas(page, "image_b"), get_image_color(0, 40, 10, gain=3), 40, 10)
    expect(page.locator("[name=gain]")).to_have_value("3")
    page.click("#auto-exposure")
    expect(page.locator("[name=gain]")).to_have_value(estimate)
    wait_for_color(get_canvas(page, "image_b"), get_image_color(0, 40, 10, gain=float(estimate)), 40, 10)


def test_playback_continues_after_all_outputs_were_hidden(page, serve, tmp_path):
    open_viewer(page, serve(write_store(tmp_path, ["image"])), 20)
    page.click("#play")
    page.get_by_label("image", exact=True).uncheck()
    wait_for_readout(page, "null")
    page.wait_for_timeout(200)  # several frame intervals
    page.get_by_label("image", exact=True).check()
    for readout in (240, 20, 240):
        page.wait_for_event("request", lambda request, readout=readout: f"readout={readout}&" in request.url)


def test_the_readout_field_steps_and_is_not_overwritten_by_playback(page, serve, tmp_path):
    open_viewer(page, serve(write_store(tmp_path, ["image"])), 20)
    for key, readout in [("ArrowUp", 40), ("ArrowUp", 60), ("ArrowDown", 40), ("ArrowRight", 60)]:
        page.press("#readout", key)
        wait_for_readout(page, readout)
    page.click("#play")
    page.locator("#readout").click(click_count=3, position={"x": 12, "y": 12})
    page.keyboard.type("13")
    for _ in range(3):
        page.wait_for_event("request", lambda request: "api/frame" in request.url)
    assert page.input_value("#readout") == "13"


def test_shortcuts_work_after_each_control(page, serve, tmp_path):
    open_viewer(page, serve(write_store(tmp_path, ["image", "saliency"])), 20)
    actions = [
        lambda: page.click("#zoom-in"),
        lambda: page.click("#overlay"),
        lambda: page.focus("#layout"),
        lambda: submit_value(page, "[name=gamma]", 2),
        lambda: page.press("[name=gain]", "ArrowUp"),
    ]
    for index, action in enumerate(actions):
        action()
        page.keyboard.press("ArrowRight")
        wait_for_readout(page, READOUTS[index + 1])
    for action in actions[:3]:
        action()
        for expected_label in ("Pause", "Play"):
            page.keyboard.press("Space")
            expect(page.locator("#play")).to_have_text(expected_label)
    expect(page.locator("#overlay")).to_be_checked()  # Space did not toggle it
    page.press("#auto-exposure", "Tab")  # a control that Tab has focused keeps its keys
    page.keyboard.press("Space")
    expect(page.locator("#overlay")).not_to_be_checked()


def test_only_controls_with_an_effect_are_shown_and_a_zero_gain_is_refused(page, serve, tmp_path):
    open_viewer(page, serve(write_store(tmp_path, ["image"])) + "#gain=2", 20)
    visible_inputs = page.locator("#exposure input:visible, #layout:visible, #follow:visible")
    assert visible_inputs.evaluate_all("nodes => nodes.map((node) => node.name)") == ["gain", "gamma"]
    submit_value(page, "[name=gain]", 0)
    expect(page.locator("#error")).to_have_text("Gain must be from 0.001 to 100000, not 0.")
    expect(page.locator("[name=gain]")).to_have_value("2")
    assert read_color(get_canvas(page, "image"), 40, 10) == get_image_color(0, 40, 10, gain=2)
    submit_value(page, "[name=gain]", 1)
    expect(page.locator("#error")).to_be_hidden()


def test_names_are_not_parsed_as_html(page, serve, tmp_path):
    name = '<img src=x id="injected"> & é#?'
    write_output(tmp_path / name, "image", name=name, recording=name)
    open_viewer(page, serve(tmp_path / name), 20)
    click_pixel(get_canvas(page, name), 10, 10)
    for selector in ("#store", "#recording option:checked", "#outputs", "#panes .name", "#charts figcaption"):
        expect(page.locator(selector)).to_contain_text(name)
    expect(page.locator("#injected")).to_have_count(0)
