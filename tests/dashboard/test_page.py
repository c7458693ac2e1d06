"""The dashboard in real Chromium."""

import asyncio
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from opentelemetry.sdk.trace import TracerProvider
from playwright.async_api import async_playwright, expect

from tests.support.sizes import long_variant
from tests.support.stack import ADMIN, Served, chat, eventually, streamed

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Half an hour off UTC's, so that a time read in the wrong zone finds nothing.
ZONE = "Asia/Kolkata"
SHORT = streamed(chat(max_tokens=3, ignore_eos=True))
PATIENT = {"x-slo-ttft-ms": "60000", "x-slo-tpot-ms": "60000"}


@pytest.fixture
async def page(program, stack):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page, wrong = await browser.new_page(timezone_id=ZONE), []
        page.on("pageerror", lambda error: wrong.append(error))
        page.on("console", lambda m: wrong.append(m.text) if "Content Security" in m.text else None)
        page.on("request", lambda r: None if r.url.startswith(stack.url) else wrong.append(r.url))
        expect.set_options(timeout=30_000)
        yield page
        await browser.close()
    assert not wrong


async def has(page, selector, *words):
    for each in words:
        await expect(page.locator(selector)).to_contain_text(each)


async def test_from_a_name_and_a_time_of_day_to_why_a_request_was_slow(stack, page):
    backends = await stack.fleet(
        options={"model": MARKUP},
        tracing=TracerProvider(),
        tenants={"red": {"keys": [{"name": "laptop", "key": "k"}]}},
        trace_ui="http://127.0.0.1:16686",
    )

    async def ask(user, **headers):
        body = SHORT | {"model": MARKUP, "user": user}
        await stack.post(body, headers=PATIENT | {"x-api-key": "k"} | headers)

    async def slowly(*_):
        await asyncio.sleep(0.5)
        return "emulate"

    await ask("bob")
    backends[0].script = slowly
    await ask(f"alice{MARKUP}", **{"x-request-id": MARKUP, "x-slo-ttft-ms": "400"})
    backends[0].script, complained = None, datetime.now(ZoneInfo(ZONE))
    for _ in range(19):
        await ask("bob")

    await page.goto(f"{stack.url}/dashboard/")
    await page.get_by_label("Admin key").press_sequentially("wrong\n")
    await has(page, "#problem", "missing or wrong")
    await page.get_by_label("Admin key").press_sequentially("admin\n")
    await has(page, "#attainment", "% of")
    await has(page, "#move-counts", re.compile(r"(\d+) in all: hand-off \(\1\)\. Shown here: 4"))
    await has(page, "main", "A hand-off sends", "is pinned", "Slack is")
    await expect(page.locator("#emulated")).to_be_visible()
    await page.get_by_role("button", name="Older").click()
    await has(page, "#page", "21 to 21 of 21")

    await page.get_by_role("button", name="Find a request").click()
    await page.keyboard.type("Alice\n")
    await page.get_by_label("Around").fill(f"{complained - timedelta(minutes=20):%H:%M}")
    await has(page, "#found", "Found none between")
    await expect(page.locator("#memory")).to_have_class("bad")
    await page.get_by_label("Around").fill(f"{complained:%H:%M}")
    await has(page, "#found", "Found 1 between", "missed (1)", "a slow backend (1)")
    await page.locator("#requests button").press("Enter")
    await has(
        page, "dialog", f"Request {MARKUP}", "Missed its SLOs", "Its backend was busy or slow"
    )
    await has(page, "dialog", f"alice{MARKUP}", "laptop", f"{MARKUP}, class chat", "hand-off")
    assert "16686/trace/" in await page.locator("dialog a").get_attribute("href")
    assert await page.locator("img").count() == 0

    # The table goes on with the keyboard in it, and a click outlasts what comes meanwhile.
    await page.keyboard.press("Escape")
    await ask("alice", **{"x-request-id": "second"})
    await has(page, "#requests", "second")
    await expect(page.locator("#requests button").last).to_be_focused()
    await page.locator("#requests button").first.hover()
    await page.mouse.down()
    await ask("alice", **{"x-request-id": "third"})
    for _ in range(2):
        await page.wait_for_event("requestfinished")
    await page.mouse.up()
    await has(page, "#detail-title", "Request second")


async def test_on_a_phone_drains_show_their_results_and_old_data_is_marked(stack, page):
    first, last = await stack.fleet(policy="aggregated")
    await stack.post(SHORT | {"user": "x" * 128})
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{stack.url}/dashboard#key=admin")
    await has(page, "#requests", "xxx")
    assert "key" not in page.url
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    background = "getComputedStyle(document.body).backgroundColor"
    light = await page.evaluate(background)
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate(background) != light

    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message) or dialog.accept())
    await page.get_by_role("button", name="Pause").click()
    await has(page, "#problem", "Paused. This is how it was at")
    for backend in first, last:
        await page.get_by_label(f"drain {backend.name}").click()
        await has(page, "#action", f"{backend.name} is drained and empty")
        await expect(page.get_by_label(f"undrain {backend.name}")).to_be_visible()
    assert ["last backend" in question for question in asked] == [False, True]
    refused = await stack.post(SHORT)
    await stack.admin("DELETE", f"/backends/{first.name}")
    await eventually(lambda: not stack.gateway.cluster.named(first.name))
    await page.get_by_label(f"undrain {first.name}").click()
    await has(page, "#action", "Could not undrain", "No backend is named")
    await expect(page.locator("#action")).to_be_in_viewport()
    await page.get_by_role("button", name="Resume").click()
    await has(page, "#refusals", "no backend (1)")
    await page.locator("#requests button").first.click()
    await has(page, "dialog", f"503 (no_backend): {refused.json()['error']['message']}")
    await page.keyboard.press("Escape")

    await stack.served.kill()
    await has(page, "#problem", "does not answer. This is how it was at")
    assert await page.evaluate("scrollY") > 700
    await expect(page.locator("#problem")).to_be_in_viewport()
    await expect(page.locator("main")).to_have_class("stale")
    stack.reconfigure(admin_key="new")
    again = Served(stack.port)
    await again.serve(stack.gateway.asgi)
    stack.push_async_callback(again.kill)
    await expect(page.get_by_label("Admin key")).to_be_in_viewport()
    await expect(page.locator("main")).to_be_hidden()
    await page.goto(f"{stack.url}/dashboard#key=new")
    await expect(page.locator("main")).to_be_visible()
    await expect(page.locator("#problem")).to_be_hidden()


@long_variant
async def test_with_workers_the_page_is_the_whole_gateways(stack, page, processes):
    backend = await stack.backend()
    flags = "--workers", "2", "--tokenizer", "none", "--admin-key", "admin"
    stack.url = url = processes.start("serve", "--backend", backend.url, *flags)
    await asyncio.to_thread(processes.wait_until_up, url, path="/ready")
    any_worker, seen = {"connection": "close"}, {}

    async def each_workers_view():
        seen.clear()
        while len(seen) < 2:
            state = (
                await stack.http.get(f"{url}/admin/dashboard", headers=ADMIN | any_worker)
            ).json()
            if state["ready"] and state["replicas"]["answered"] == 2:
                seen[state["replica"]] = state
            await asyncio.sleep(0.05)
        return seen.values()

    async def agree_on_session_ids():
        await stack.post(SHORT, headers=any_worker | {"x-session-id": "a", "x-slo-class": "batch"})
        rows = next(iter(await each_workers_view()))["recent"]
        latest = {row["replica"]: row["session"] for row in reversed(rows)}
        return len(latest) == 2 and len(set(latest.values())) == 1

    async with asyncio.timeout(60):
        await each_workers_view()
        while not await agree_on_session_ids():
            pass
        for _ in range(20):
            await stack.post(SHORT, headers=PATIENT | any_worker | {"x-session-id": "hers"})
        for state in await each_workers_view():
            assert state["attainment"]["chat"] == {"met": 20, "requests": 20}
            assert len({row["replica"] for row in state["recent"]}) == 2
            assert state["fleets"][0]["sessions"] == 2
    await page.goto(f"{url}/dashboard#key=admin")
    await has(page, "#about", "2 replicas together")
    await has(page, "#attainment", "100% of 20")
    await page.get_by_role("searchbox").fill("hers")
    await page.get_by_label("Result").select_option("met")
    await page.wait_for_event("requestfinished", lambda request: "text=hers" in request.url)
    await has(page, "#found", "Found 20: met (20).")
    processes.children[url].terminate()
    await asyncio.to_thread(processes.children[url].wait, 30)
