"""A real browser: the machine's Chromium, driven by Playwright."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.needs import require

NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    """One for a module: Playwright holds the thread's event loop, which async tests need back."""
    program = next(filter(None, map(shutil.which, NAMES)), None)
    require(program, "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A tab with no cookies. The test fails if a script in it throws."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        tab, errors = context.new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
    assert errors == []
