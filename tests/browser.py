import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")


@contextmanager
def new_page(width=900, height=600):
    """A page that can reach this machine alone."""
    from playwright.sync_api import sync_playwright

    flags = [
        "--enable-unsafe-swiftshader",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
        yield browser.new_page(viewport={"width": width, "height": height})
