"""Reports as headless Chromium shows them."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

HOSTILE = '"><script>document.title="taken"</script><img src=x onerror=alert(1)>'
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium, which .ci/run installs")


@contextmanager
def opened(file, scripts=0):
    """Open the page. It must request nothing else, have only its own `scripts`, and fit a phone and a desktop."""
    from playwright.sync_api import sync_playwright

    address, faults = Path(file).resolve().as_uri(), []
    with sync_playwright() as playwright:
        # No name resolves, so neither the page nor the browser itself can reach anything.
        options = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options).new_page()
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.goto(address)
        assert page.locator("script").count() == scripts
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page
    assert faults == []


def heights_of_curves(page):
    return page.locator("polyline").evaluate_all("lines => lines.map(line => line.getBoundingClientRect().height)")
