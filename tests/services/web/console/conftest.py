import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.replay.conftest import desk, story
from tests.services.access.conftest import home
from tests.services.web.gateway.calling import http_service

__all__ = ["desk", "home", "story"]

expect.set_options(timeout=30_000)

_QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@pytest.fixture
async def web(nats_url, namespace):
    """An HTTP client of the console, in the test's namespace."""
    async with http_service(nats_url, namespace) as client:
        yield client


@pytest.fixture
async def page():
    """A browser's tab. A script error, a breach of the policy or an outside request fails it."""
    faults = []

    def on_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:")):
            faults.append(request.url)

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    async with async_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("google-chrome")
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        page = await browser.new_page()
        page.on("request", on_request)
        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        await browser.close()
    assert faults == []
