"""What the panes show: crops, bins, wipes, differences, color images and tracks."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import spikeline
from spikeline.core.series import COLOR_IMAGE, FLOW, IMAGE, Series
from spikeline.core.tracks import TRACKS
from spikeline.storage.exports.colormaps import DIFFERENCE_COLORS
from spikeline.storage.exports.tracks import TRACK_COLORS
from tests.storage.viewer.page_actions import (
    BLANK,
    BROWSER_GROUP,
    READ_COLOR_SCRIPT,
    RECORD_LABELS_SCRIPT,
    click_pixel,
    get_canvas,
    get_canvas_position,
    get_image_color,
    open_viewer,
    read_color,
    save_frame,
    submit_value,
    to_gray,
    wait_for_color,
    wait_for_readout,
)
from tests.support.recordings import FRAME_SIZE, read_output, run_pipeline
from tests.support.stores import HEIGHT, OUTPUT_VALUES, READOUTS, WIDTH, commit_items, create_output, write_store

pytestmark = BROWSER_GROUP

MARKER_COLOR = [0, 229, 255, 255]
ALL_ITEMS = range(len(READOUTS))


def write_crop(root, name, left, top, width, height, scale=1):
    series = Series(IMAGE, READOUTS, height, width, offset=(left, top))
    values = scale * OUTPUT_VALUES["image"][:, top : top + height, left : left + width]
    commit_items(create_output(root, name, series), values, ALL_ITEMS)
    return root


def drag_divider(page, canvas, *pixel, **options):
    page.get_by_role("slider", name="Wipe").drag_to(
        canvas, target_position=get_canvas_position(canvas, *pixel, **options), force=True
    )


def test_zoom_and_pan_move_all_panes(page, serve, tmp_path):
    write_crop(write_store(tmp_path, ["image"]), "crop", 20, 10, 25, 20)
    open_viewer(page, serve(tmp_path) + "#gain=2", 20)
    image, crop = get_canvas(page, "image"), get_canvas(page, "crop")
    page.click("#zoom-in")
    assert read_color(image, 45, 17) == read_color(crop, 45, 17) == get_image_color(0, 35, 17, gain=2)
    start, end = (get_canvas_position(image, x, 17) for x in (45, 25))
    image.drag_to(image, source_position=start, target_position=end)
    assert read_color(image, 25, 17) == read_color(crop, 25, 17) == get_image_color(0, 35, 17, gain=2)
    page.mouse.wheel(0, -400)  # the pixel under the pointer stays there
    wait_for_color(crop, get_image_color(0, 37, 17, gain=2), 36, 17)
    assert read_color(crop, 25, 17) == get_image_color(0, 35, 17, gain=2)


def test_the_wipe_aligns_different_crops_and_its_divider_is_dragged(page, serve, tmp_path):
    write_crop(write_crop(tmp_path, "a", 5, 3, 30, 20), "b", 20, 10, 28, 22, scale=0.5)
    open_viewer(page, serve(tmp_path) + "#gain=2", 20)
    page.select_option("#layout", "wipe")
    canvas, scene = get_canvas(page, "a"), (5, 3, 43, 29)
    for divider_x, gain in [(33, 2), (22, 1)]:
        drag_divider(page, canvas, divider_x, 15, scene=scene)
        assert read_color(canvas, 27, 15, scene=scene) == get_image_color(0, 27, 15, gain)
        assert read_color(canvas, 5, 3, scene=scene) == get_image_color(0, 5, 3, gain=2)
        assert read_color(canvas, 47, 31, scene=scene) == get_image_color(0, 47, 31, gain=1)
        assert read_color(canvas, 47, 3, scene=scene) == BLANK
    click_pixel(canvas, 27, 15, scene=scene)
    expect(page.locator("#charts figcaption")).to_contain_text(["a at (27, 15): 0.138", "b at (27, 15): 0.069"])


def test_a_binned_output_shares_the_scene_coordinates(page, serve, clip, out):
    binned = {"type": "bin", "inputs": {"image": "image"}, "params": {"pixels": 3}}
    run_pipeline({"extends": "tfp", "stages": {"binned": binned}, "save": ["image", "binned"]}, clip, out)
    open_viewer(page, serve(out) + "#gain=1", 20)
    scene, value = (0, 0, *FRAME_SIZE), read_output(out, "binned")[0, 4, 7]
    click_pixel(get_canvas(page, "image"), 22, 13, scene=scene)
    expect(page.locator("#charts figcaption").first).to_contain_text(f"binned at (22, 13): {value:.4g}")
    for name, left_edge in [("image", 21.5), ("binned", 20.5)]:
        position = get_canvas_position(get_canvas(page, name), left_edge, 13, scene=scene)
        assert get_canvas(page, name).evaluate(READ_COLOR_SCRIPT, [position["x"] - 1, position["y"]]) == MARKER_COLOR
    page.click("#close-traces")
    page.select_option("#layout", "wipe")
    page.select_option("#left", "image")
    page.select_option("#right", "binned")
    wait_for_color(get_canvas(page, "binned"), to_gray(value), 23, 14, scene=scene)


def test_outputs_of_two_stores_are_shown_side_by_side_and_subtracted(page, serve, tmp_path):
    first = write_store(tmp_path / "a.zarr", ["image", "flow"])
    series, values = Series(IMAGE, READOUTS[2::2], HEIGHT, WIDTH), OUTPUT_VALUES["image"][2::2].copy()
    values[:, 20:, :10] += 0.02
    values[:, 20:, 40:] -= 0.02
    commit_items(create_output(tmp_path / "b.zarr", "image", series), values, range(len(series)))
    open_viewer(page, serve(first, tmp_path / "b.zarr"), 60)
    expect(page.locator("#panes .name")).to_have_text(["image", "b.zarr:image", "flow"])
    page.select_option("#layout", "difference")
    canvas = get_canvas(page, "b.zarr:image - image")
    for x, color in [(5, DIFFERENCE_COLORS[-1]), (25, (255, 255, 255)), (45, DIFFERENCE_COLORS[0])]:
        wait_for_color(canvas, [*color, 255], x, 25)
    expect(page.locator("[name=max_difference]")).to_have_value("0.02")
    expect(page.locator("#difference-units")).to_have_text("spikes per read-out")
    submit_value(page, "[name=max_difference]", 0.04)
    page.keyboard.press("ArrowRight")
    wait_for_readout(page, 100)
    assert read_color(canvas, 5, 25) == pytest.approx([*DIFFERENCE_COLORS[-2], 255], abs=3)
    click_pixel(canvas, 45, 25)
    expect(page.locator("#charts figcaption").last).to_contain_text("b.zarr:image - image at (45, 25): -0.02")

    page.select_option("#right", "flow")
    expect(page.locator("#error")).to_contain_text("cannot subtract image from flow")
    expect(page.locator("#panes .name")).to_have_text(["image", "flow"])
    page.select_option("#layout", "side")
    expect(page.locator("#error")).to_be_hidden()


def test_a_color_image_is_white_balanced(page, serve, tmp_path):
    series = Series(COLOR_IMAGE, READOUTS, HEIGHT, WIDTH)
    values = OUTPUT_VALUES["image"][..., None] * (0.5, 1, 0.8)  # a gray scene under green light
    commit_items(create_output(tmp_path, "image", series), values, ALL_ITEMS)
    open_viewer(page, serve(tmp_path) + "#gain=2", 20)
    canvas, gray = get_canvas(page, "image"), get_image_color(0, 40, 10, gain=2)
    assert read_color(canvas, 40, 10) == gray
    assert (page.input_value("[name=red_gain]"), page.input_value("[name=blue_gain]")) == ("2", "1.25")
    submit_value(page, "[name=red_gain]", 1)
    wait_for_color(canvas, [gray[0] / 2, *gray[1:]], 40, 10)
    click_pixel(canvas, 40, 10)
    expect(page.locator("#charts .legend")).to_contain_text(["R 0.09", "G 0.18", "B 0.144"])


def test_tracks_are_drawn_over_the_image_of_their_crop(page, serve, tmp_path):
    store, scene = write_crop(tmp_path / "store", "image", 10, 5, 40, 30), (10, 5, 40, 30)
    rows = np.full((len(READOUTS), TRACKS.max_rows, len(TRACKS.components)), np.nan)
    rows[1:, 0] = (2, 8, 10, 12, 6, 14, 13, 0.03, 0.04, np.nan, 1)
    commit_items(create_output(store, "tracks", Series(TRACKS, READOUTS, 30, 40, offset=(10, 5))), rows, ALL_ITEMS)
    open_viewer(page, serve(store) + "#gain=2", 20)
    labels = page.evaluate_handle(RECORD_LABELS_SCRIPT)
    page.keyboard.press("ArrowRight")
    wait_for_readout(page, 40)
    canvas = get_canvas(page, "tracks")
    assert labels.json_value()[-1]["text"] == "#2: 1,000 px/s"
    assert (
        read_color(canvas, 17.5, 18, scene=scene)
        == read_color(canvas, 24, 20.5, scene=scene)
        == [*TRACK_COLORS[1], 255]
    )
    assert read_color(canvas, 24, 18, scene=scene) == get_image_color(1, 24, 18, gain=2)
    spikeline.export(store, "tracks", tmp_path / "expected.png", start=40, stop=41, gain=2)
    assert save_frame(page, "tracks").path().read_bytes() == (tmp_path / "expected.png").read_bytes()
    page.uncheck("#overlay")
    expect(page.locator("#panes td")).to_have_text(["2", "8", "10", "12", "6", "14", "13", "0.03", "0.04", "1000", "1"])


def test_exported_mp4_plays_with_correct_colors(page, tmp_path):
    rightward = np.broadcast_to([5, 0], (12, HEIGHT, WIDTH, 2))
    commit_items(create_output(tmp_path / "s", "flow", Series(FLOW, range(12), HEIGHT, WIDTH)), rightward, range(12))
    spikeline.export(tmp_path / "s", "flow", tmp_path / "a.mp4", max_flow=10)
    (tmp_path / "a.html").write_text('<video src="a.mp4" muted></video>')
    page.goto((tmp_path / "a.html").as_uri())
    play_script = """async (video) => {
        await video.play();
        await new Promise((resolve) => (video.onended = resolve));
        return [video.videoWidth, video.videoHeight, video.duration];
    }"""
    assert page.locator("video").evaluate(play_script) == [WIDTH + 1, HEIGHT + 1, 12 / 25]
    page.locator("video").screenshot(path=tmp_path / "screenshot.png")
    actual = Image.open(tmp_path / "screenshot.png").getpixel((45, 17))[:3]
    assert actual == pytest.approx((255, 127, 127), abs=4)


def test_tracks_are_not_drawn_over_an_earlier_image(page, serve, tmp_path):
    store, image_readouts = tmp_path / "store", READOUTS[::2]
    image = create_output(store, "image", Series(IMAGE, image_readouts, HEIGHT, WIDTH))
    commit_items(image, OUTPUT_VALUES["image"][::2], range(len(image_readouts)))
    rows = np.full((len(READOUTS), TRACKS.max_rows, len(TRACKS.components)), np.nan)
    commit_items(create_output(store, "tracks", Series(TRACKS, READOUTS, HEIGHT, WIDTH)), rows, ALL_ITEMS)
    open_viewer(page, serve(store) + "#hidden=image", 20)
    labels = page.evaluate_handle(RECORD_LABELS_SCRIPT)
    page.keyboard.press("ArrowRight")
    wait_for_readout(page, 40)
    assert labels.json_value()[-1]["text"] == "no image at read-out 40"
