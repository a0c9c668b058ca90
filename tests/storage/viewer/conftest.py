import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import spikeline

TIMEOUT_MS = 60_000

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture
def serve():
    """Starts a viewer with the arguments of `spikeline.view`, and returns its URL."""
    with contextlib.ExitStack() as stack:
        yield lambda *stores, **options: stack.enter_context(spikeline.view(*stores, **options)).url


@pytest.fixture(scope="package")
def store_url(store):
    """The URL of one viewer of `store`."""
    with spikeline.view(store) as viewer:
        yield viewer.url


@pytest.fixture(scope="package")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")  # .ci/run fails without it
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="package")
def shared_page(browser):
    page = browser.new_page(viewport={"width": 800, "height": 600})
    page.set_default_timeout(TIMEOUT_MS)
    return page


@pytest.fixture
def page(shared_page, serve):
    """A page that fails the test on a script error or a security policy violation. It unloads before `serve` ends."""
    errors = []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: "Content Security" in message.text and errors.append(message.text),
    }
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    yield shared_page
    shared_page.goto("about:blank")
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not errors
