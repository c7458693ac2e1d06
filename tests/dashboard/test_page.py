"""The dashboard in real Chromium."""

import asyncio
import re
from datetime import datetime, timedelta
from urllib.parse import quote
from zoneinfo import ZoneInfo

import pytest
from opentelemetry.sdk.trace import TracerProvider
from playwright.async_api import async_playwright, expect

from gateway.lab.hardware.profile import A100
from tests.support.batches import Client, line, lines
from tests.support.sizes import long_variant
from tests.support.stack import ADMIN, Served, Stack, chat, eventually, streamed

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


async def refreshed(page):
    """Once an answer that was asked for after this call has been shown."""
    for _ in range(3):
        await page.wait_for_event("requestfinished")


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
    await page.locator("#move-counts button").click()
    await expect(page.get_by_role("searchbox")).to_have_value("moved:hand-off")
    await has(page, "#page", "1 to 20 of 2")
    await page.get_by_role("button", name="Clear").click()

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
    await ask("alice2", **{"x-request-id": "second"})
    await has(page, "#requests", "second")
    await expect(page.locator("#requests button").last).to_be_focused()
    await page.locator("#requests button").first.hover()
    await page.mouse.down()
    await ask("alice3", **{"x-request-id": "third"})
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


async def test_the_page_says_what_a_stopped_replica_took_with_it(stack, page, steady_redis):
    backend, redis = await stack.backend(), steady_redis()
    async with Stack() as other:
        await other.start_gateway([backend.url], redis=redis)
        await stack.start_gateway([backend.url], redis=redis)
        await other.post(SHORT | {"user": "alice"})
        await page.goto(f"{stack.url}/dashboard#key=admin")
        await page.get_by_role("searchbox").press_sequentially("alice\n")
        await has(page, "#found", "Found 1")
        await has(page, "#about", "2 replicas")
        await refreshed(page)
        stopping = datetime.now(ZoneInfo(ZONE)).replace(microsecond=0)
    await has(page, "#found", "Found none")
    await has(page, "#memory", "A replica stopped", "its requests are lost")
    await expect(page.locator("#memory")).to_have_class("bad")
    await has(page, "#problem", "The last minute's figures leave them out")
    stopped, whole = re.findall(r"\d\d:\d\d:\d\d", await page.locator("#memory").inner_text())
    since_then = range((datetime.now(ZoneInfo(ZONE)) - stopping).seconds + 1)
    assert stopped == whole in [f"{stopping + timedelta(seconds=n):%T}" for n in since_then]


async def test_the_drain_notice_is_always_the_present_state(stack, page):
    (backend,) = await stack.fleet(1)
    backend.paused, asked = True, []
    for count in 1, 2:
        asked.append(asyncio.create_task(stack.post(SHORT | {"max_tokens": 60})))
        await eventually(lambda n=count: sum(job.generated > 0 for job in stack.jobs) == n)
    page.on("dialog", lambda dialog: dialog.accept())
    await page.goto(f"{stack.url}/dashboard#key=admin")
    await page.get_by_label(f"drain {backend.name}").click()
    await has(page, "#action", "2 streams still on it", "Do not restart")
    asked.pop().cancel()
    await has(page, "#action", "1 stream still on it")
    await has(page, "#backends", "1 stream,")

    # Neither a pause nor a selection keeps it from being true.
    await page.get_by_role("button", name="Pause").click()
    await page.locator("#action-result").select_text()
    backend.paused = False
    await asked.pop()
    await has(page, "#action", "drained and empty. It is safe to restart")
    await stack.admin("POST", f"/backends/{backend.name}/undrain")
    await expect(page.locator("#action-result")).to_have_text(f"{backend.name} is in service.")
    await stack.served.kill()
    await has(page, "#action", f"The state of {backend.name} is not known")


async def test_a_refresh_leaves_the_selection_and_the_focus_alone(stack, page):
    (backend,) = await stack.fleet(1, options={"profile": A100.slowed(0.3)})

    def ask(name, **more):
        return stack.post(SHORT | more, headers=PATIENT | {"x-request-id": name})

    backend.paused = True
    running = asyncio.create_task(ask("first", max_tokens=40))
    await page.goto(f"{stack.url}/dashboard#key=admin")
    first, selected = page.get_by_label("request first"), "getSelection().toString()"
    await first.press("Shift")
    backend.paused = False
    await running
    await ask("second")
    await has(page, "#found", "Found 2: met (2)")
    await expect(first).to_be_focused()

    # Newer requests would push its row off the page.
    for _ in range(20):
        await ask("later")
    await expect(page.locator("#requests-held")).to_be_visible()
    await expect(first).to_be_focused()
    await first.blur()
    await has(page, "#found", "Found 22")

    for place in "#requests td:last-child", "#backends b", "#attainment span:last-child":
        await page.locator(place).last.select_text()
        before = await page.evaluate(selected)
        await ask("more")
        await refreshed(page)
        assert before and await page.evaluate(selected) == before
    await page.evaluate("getSelection().removeAllRanges()")
    await expect(page.locator(place)).not_to_have_text(before)


@pytest.mark.parametrize("written", [str, quote])
async def test_a_key_in_the_address_may_have_any_character(stack, page, written):
    key = 'a"<b>`%41#&+'
    await stack.fleet(1, admin_key=key)
    await page.goto(f"{stack.url}/dashboard#key={written(key)}")
    await expect(page.locator("main")).to_be_visible()


async def test_a_wrong_day_and_a_wrong_model_are_explained(stack, page):
    await stack.fleet(1)
    await stack.post(SHORT | {"model": MARKUP})
    await page.goto(f"{stack.url}/dashboard#key=admin")
    await has(page, "#requests", "error 404", MARKUP)
    await page.locator("#requests button").click()
    await has(page, "dialog", f"Model asked for{MARKUP}")
    await page.keyboard.press("Escape")
    await page.get_by_label("Around").fill("14:00")
    for day in "0002-01-01", "275760-01-01":
        await page.locator("#day").fill(day)
        await has(page, "#found", "its year is not between 1971 and 9999")
        await page.locator("#day").fill("2020-01-01")
        await has(page, "#found", "Found none between")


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


@long_variant
async def test_a_batch_has_a_bar_until_it_ends(stack, page, tmp_path):
    batches = {"store": str(tmp_path), "takeover": "2s"}
    await stack.fleet(1, options={"profile": A100}, batches=batches)
    client = Client(stack)
    batch = await client.start(lines(3) + line("long", chat(max_tokens=7000, ignore_eos=True)))
    await page.goto(f"{stack.url}/dashboard#key=admin")
    await has(page, "#batch-work", "1 unfinished", f"default: {batch.id}", "3 of 4, due")
    await client.batches.cancel(batch.id)
    await has(page, "#batch-work", "none unfinished")


@long_variant
async def test_a_splits_models_stand_side_by_side(stack, page):
    urls = [(await stack.backend(model=name)).url for name in ("v1", MARKUP)]
    await stack.start_gateway(urls, splits={"prod": {"v1": 0, MARKUP: 9, "v3": 1}})
    for _ in range(3):
        await stack.post(SHORT | {"model": "prod"}, headers=PATIENT)
    await page.goto(f"{stack.url}/dashboard#key=admin")
    rows = page.locator("#splits tr")
    await expect(rows.nth(1).locator("td")).to_have_text(
        ["prod", MARKUP, "90%", "1", "0", "3", "100%", "0", *[re.compile(r"\d m?s")] * 2]
    )
    await expect(rows.nth(2).locator(".bad")).to_have_text(["0"])
