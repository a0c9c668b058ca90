"""Actions on the viewer's page, and measurements of it."""

import pytest
from playwright.sync_api import expect

from tests.support.services import wait_until
from tests.support.stores import HEIGHT, OUTPUT_VALUES, WIDTH

BROWSER_GROUP = pytest.mark.xdist_group("browser")  # so that one worker starts one browser
READ_COLOR_SCRIPT = """(canvas, [x, y]) => [...canvas.getContext("2d").getImageData(x, y, 1, 1).data]"""
# Returns the text, left edge and right edge of each label that a canvas draws from now on, with the canvas's width.
RECORD_LABELS_SCRIPT = """() => {
    const { prototype } = CanvasRenderingContext2D, { fillText } = prototype, labels = [];
    prototype.fillText = function (text, x, ...rest) {
        const { actualBoundingBoxLeft: left, actualBoundingBoxRight: right } = this.measureText(text);
        labels.push({ text, left: x - left, right: x + right, canvasWidth: this.canvas.clientWidth });
        fillText.call(this, text, x, ...rest);
    };
    return labels;
}"""
BLANK = [0, 0, 0, 0]


def open_viewer(page, url, expected_readout):
    page.goto(url)
    wait_for_readout(page, expected_readout)


def wait_for_readout(page, readout):
    expect(page.locator("#panes")).to_have_attribute("data-readout", str(readout))


def submit_value(page, selector, value):
    page.fill(selector, str(value))
    page.press(selector, "Enter")


def get_pane(page, name):
    return page.locator("#panes figure").filter(has=page.get_by_title(name, exact=True))


def get_canvas(page, name):
    return get_pane(page, name).locator("canvas")


def get_canvas_position(canvas, x, y, scene=(0, 0, WIDTH, HEIGHT)):
    """Return the position of the center of the scene's pixel (`x`, `y`) on `canvas`, at the default zoom."""
    box, (left, top, width, height) = canvas.bounding_box(), scene
    scale = min(box["width"] / width, box["height"] / height)
    return {
        "x": box["width"] / 2 + (x + 0.5 - left - width / 2) * scale,
        "y": box["height"] / 2 + (y + 0.5 - top - height / 2) * scale,
    }


def click_pixel(canvas, *pixel, **options):
    canvas.click(position=get_canvas_position(canvas, *pixel, **options))


def read_color(canvas, *pixel, **options):
    """Return the RGBA color at `get_canvas_position(canvas, *pixel, **options)`."""
    return canvas.evaluate(READ_COLOR_SCRIPT, [*get_canvas_position(canvas, *pixel, **options).values()])


def wait_for_color(canvas, expected, *pixel, **options):
    wait_until(lambda: read_color(canvas, *pixel, **options) == pytest.approx(expected, abs=1), timeout=60)


def to_gray(value):
    return [*[round(value * 255)] * 3, 255]


def get_image_color(item, x, y, gain):
    return to_gray(OUTPUT_VALUES["image"][item, y, x] * gain)


def save_frame(page, name):
    """Click the Save button of the pane `name`, and return the download."""
    with page.expect_download() as download:
        get_pane(page, name).get_by_text("Save").click()
    return download.value
