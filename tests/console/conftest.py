from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.support import BROWSER_FLAGS, Console, running_yard
from tests.support.servers import tool

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def browser():
    chromium = tool("chromium")
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        yield launched
        await launched.close()


@pytest.fixture(scope="module")
async def yard(tmp_path_factory):
    async with running_yard(tmp_path_factory.mktemp("data")) as running:
        yield running


@pytest.fixture
async def open_console(browser):
    """Opens a tab, signed in if given a key. Afterwards it must have broken no rule."""
    consoles = []
    async with AsyncExitStack() as stack:

        async def open_tab(address, key=None, route="", **options):
            context = await stack.enter_async_context(await browser.new_context(reduced_motion="reduce", **options))
            consoles.append(console := Console(await context.new_page(), address))
            await console.start(key, route)
            return console

        yield open_tab
    assert [fault for console in consoles for fault in console.faults] == []


@pytest.fixture
async def console(yard, open_console):
    return await open_console(yard.mesh.http, yard.mesh.key)
