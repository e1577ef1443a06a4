"""The dashboard, in headless Chromium."""

import re

import pytest
from playwright.async_api import async_playwright, expect

from policies.planning.tuner import Action, Decision
from tests.support.captures import MODEL
from tests.support.monitoring import DRAFTING, PLAIN, caught_up, emulated, scrape
from tests.support.programs import require

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
MARKUP = "<img/src=x/onerror=alert(1)><b>"
PHONE = {"width": 360, "height": 740}
TEXT_EDGES = """row => [...row.querySelectorAll("td.total")].map(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    const {left, right} = range.getBoundingClientRect();
    return [left, right];
})"""

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    """A test fails if its page throws, breaks its own policy, or asks another host for anything."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require("chromium"), args=FLAGS)
        page, errors, origins = await browser.new_page(color_scheme="light"), [], set()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        await page.clock.install()
        yield page
        await browser.close()
    assert not errors
    assert len(origins) == 1


async def poll(page):
    await page.clock.run_for(2100)


async def overflows(page):
    return await page.evaluate("document.documentElement.scrollWidth > innerWidth")


async def test_it_shows_whether_speculation_pays_for_which_workload_and_why(judged, page):
    gateway = await judged()
    await gateway.http.get("/admin/advice")
    decision = Decision("b", Action.ROLL_BACK, PLAIN, DRAFTING, "it was slower")
    gateway.gateway.tuner._journal.record(decision)
    assert (await scrape(gateway)).sum("tuner_decisions_total", action="roll_back") == 1
    await caught_up(gateway)
    state = (await gateway.http.get("/admin/overview")).json()
    await page.goto(f"{gateway.url}/dashboard/")

    verdict = page.locator("#verdict")
    await expect(verdict.locator("h2")).to_have_text("Speculation is paying")
    await expect(verdict.locator(".speedup")).to_have_text(f"{state['overall']['speedup']:.2f}×")
    await expect(verdict.locator(".badge")).to_have_text("measured")
    speedups = [f"{each['speedup']:.2f}×" for each in state["by_workload"].values()]
    await expect(verdict.locator(".workload > b")).to_have_text(speedups)
    await expect(page.locator("#advice .summary")).not_to_contain_text("no engine has answered")
    await expect(page.locator("#notices")).to_contain_text("SIMULATED")  # the engines say so

    await expect(page.locator(".decision")).to_contain_text("roll back b plain → dflash-3")

    shares = state["engines"][1]["workloads"]["math"]["per_position"]
    cells = page.locator(".heatmap tr", has_text="math").locator(".heat")
    await expect(cells).to_have_text([str(int(100 * share + 0.5)) for share in shares])
    await expect(verdict).to_contain_text(re.compile("best on [ab]"))
    await expect(page.locator(".address")).to_have_text([each["url"] for each in state["engines"]])
    row = await page.locator(".heatmap tr", has_text="math").evaluate(TEXT_EDGES)
    assert row[1][0] - row[0][1] > 4
    await expect(page.locator(".sankey path")).to_have_count(8)

    await page.locator(".request summary").first.click()
    await gateway.chat(headers={"x-request-id": "newer"})
    async with page.expect_response(re.compile("requests")):
        await poll(page)
    await expect(page.locator(".request[open]")).to_contain_text("next in turn")
    await expect(page.locator("#requests")).not_to_contain_text("newer")

    await page.locator('[data-chart="Throughput"]').hover()
    await expect(page.locator("#readout")).to_contain_text("tool_use")
    await page.set_viewport_size(PHONE)
    assert not await overflows(page)


async def test_it_charts_each_draft_length_beside_the_load_and_names_its_mode(lengths, page):
    await page.goto(f"{lengths.url}/dashboard")
    cards = page.locator(".engine")
    await expect(cards.locator(".length .badge")).to_have_text(["fixed", "live", "pinned", "fixed"])
    await expect(cards.nth(1)).to_contain_text("Drafting, measured")
    await expect(cards.nth(2)).to_contain_text("Drafting, inferred")
    await expect(cards.nth(3)).to_contain_text((await lengths.engines())["d"]["length"]["reason"])

    pinned = page.locator('[data-chart="Draft length of c"]')
    await pinned.hover(position={"x": (await pinned.bounding_box())["width"] - 1, "y": 5})
    await expect(page.locator("#readout b")).to_have_text("2")
    left, right = [await cards.nth(2).locator(each).bounding_box() for each in (".length", ".load")]
    assert left["y"] == right["y"] and left["x"] < right["x"]

    await lengths.http.post("/admin/engines/c/length", json={"length": 0})
    await expect(cards.nth(2).locator(".length b")).to_have_text("0")
    await expect(pinned.locator("path")).to_have_attribute("d", re.compile(r",100\.00$"))
    assert not re.search("NaN|undefined|null", await page.inner_text("body"))
    await page.set_viewport_size(PHONE)
    assert not await overflows(page)


async def test_it_starts_empty_marks_old_figures_and_comes_back(engine, serve, page):
    only = await engine()
    gateway = await serve(only)
    await page.goto(f"{gateway.url}/dashboard")
    await expect(page.locator("#verdict")).to_contain_text("Waiting for traffic")
    await expect(page.locator("#notices")).not_to_contain_text("SIMULATED")
    assert not re.search("NaN|undefined|null", await page.inner_text("body"))

    await page.context.set_offline(True)
    await expect(page.locator("#connection")).to_have_text("Disconnected")
    await expect(page.locator("#trouble")).to_contain_text("These figures are from")
    await only.stop()
    await gateway.status_of("a", "down")
    await page.context.set_offline(False)
    await expect(page.locator("#verdict")).to_contain_text("No engine is up")
    await expect(page.locator("#notices")).to_contain_text("a is down")
    await expect(page.locator("#trouble")).to_be_hidden()


async def test_it_asks_for_the_admin_key_and_shows_nothing_without_it(engine, serve, page):
    gateway = await serve(await engine(model="private"), auth={"admin_key": "right"})
    for route in ("overview", "history"):
        assert (await gateway.http.get(f"/admin/{route}")).status_code == 401
    reply = await page.goto(f"{gateway.url}/dashboard")
    assert "default-src 'none'" in reply.headers["content-security-policy"]

    for key, refusal in (("wrong", "refused"), ("ключ", "ASCII"), ("right", None)):
        await page.get_by_label("Admin key").fill(key)
        await page.keyboard.press("Enter")
        if refusal:
            await expect(page.locator("#refusal")).to_contain_text(refusal)
    await expect(page.locator("#about")).to_contain_text("private")
    await page.reload()
    await expect(page.locator("#about")).to_contain_text("private")
    assert "right" not in page.url + await page.evaluate("JSON.stringify(localStorage)")

    await page.get_by_text("Forget key").click()
    await expect(page.get_by_label("Admin key")).to_be_visible()
    assert "private" not in await page.content()


async def test_closed_admin_routes_are_explained_in_either_theme_and_behind_a_prefix(
    engine, serve, page
):
    async def proxy(route):
        if "/prefix/" not in route.request.url:
            return await route.abort()
        reply = await route.fetch(url=route.request.url.replace("/prefix/", "/"))
        return await route.fulfill(response=reply)

    gateway = await serve(await engine(), auth={"api_keys": [{"name": "app", "key": "k"}]})
    await page.route("**/*", proxy)
    await page.goto(f"{gateway.url}/prefix/dashboard")
    await expect(page.locator("#trouble")).to_contain_text("Set `auth.admin_key`")

    body, light, dark = page.locator("body"), "rgb(243, 245, 247)", "rgb(13, 17, 23)"
    await expect(body).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", dark)
    await page.get_by_text("Theme").click()
    await page.reload()
    await expect(body).to_have_css("background-color", light)
    await page.unroute_all(behavior="ignoreErrors")


async def test_names_stay_text_and_a_large_pool_fits_a_phone(engine, serve, page):
    engines = [await engine(model=MARKUP) for _ in range(12)]
    entries = [{"name": f"{n}".rjust(63, "w"), "url": each.url} for n, each in enumerate(engines)]
    gateway = await serve(*entries, classifier={"workloads": [{"name": "constructor"}]})
    gateway.gateway.warn("test", MARKUP)
    headers = {"x-request-id": MARKUP, "x-draftgate-workload": "constructor"}
    assert (await gateway.chat(model=MARKUP, headers=headers)).status_code == 200
    await engines[11].stop()
    await gateway.status_of(entries[11]["name"], "down")
    await page.set_viewport_size(PHONE)
    await page.goto(f"{gateway.url}/dashboard")

    for part in ("#about", "#notices", "#requests"):
        await expect(page.locator(part)).to_contain_text(MARKUP)
    await expect(page.locator("img")).to_have_count(1)
    await expect(page.locator(".engine:visible")).to_have_count(8)
    await expect(page.locator(".engine").first).to_contain_text("down")
    await expect(page.locator("#flows")).to_contain_text("12 engines")
    assert not await overflows(page)


async def test_requests_are_found_filtered_and_paused_and_models_are_apart(stack, serve, page):
    entries = [
        await emulated(stack, DRAFTING),
        await emulated(stack, DRAFTING, served_names=("m2",)),
    ]
    keys = [{"name": name, "key": name * 3} for name in ("app", "batch")]
    gateway = await serve(
        entries[0], {"url": entries[1]["url"]}, auth={"api_keys": keys, "admin_key": "k"}
    )

    async def send(name, key="app", **fields):
        headers = {"x-request-id": name, "authorization": f"Bearer {key * 3}"}
        await gateway.chat(headers=headers, max_tokens=37, ignore_eos=True, **fields)

    async def shown_after_two_looks(name):
        await send(name)
        for _ in range(2):
            async with page.expect_response(re.compile("requests")):
                await poll(page)
        return name in await ids.all_inner_texts()

    for name in ("warm", "up", "../order?17"):
        await send(name)
    await send("other", "batch", model="m2")
    await send("lost", model="none")
    await page.goto(f"{gateway.url}/dashboard")
    await page.get_by_label("Admin key").fill("k")
    await page.keyboard.press("Enter")
    ids = page.locator("#request-list summary code")
    await expect(page.locator("#request-list summary").first).to_contain_text("404 model_not_found")
    for part in ("#verdict h3", "#engines > h3"):
        await expect(page.locator(part)).to_have_text([MODEL, "m2"])
    await expect(page.locator(".engine h3").last).to_have_text("b drafter-3, not declared")

    await page.get_by_label("Find a request").fill(" ../order?17 ")
    await page.keyboard.press("Enter")
    compared = page.locator("#found .compared tr")
    await expect(compared.nth(1)).to_have_text(re.compile(r"^Predicted.* ms$"))
    await expect(compared.nth(2).locator("td").nth(2)).to_have_text("37")
    await page.get_by_label("Find a request").fill("never")
    await page.keyboard.press("Enter")
    await expect(page.locator("#found")).to_contain_text("No recent request has this id")

    await page.get_by_label("Filter by key").fill("batch")
    await expect(ids).to_have_text(["other"])
    await page.get_by_label("Filter by key").fill("")
    await page.get_by_label("Filter by result").select_option("refused")
    await expect(ids).to_have_text(["lost"])
    await page.get_by_label("Filter by result").select_option("")
    await page.get_by_label("Filter by model").select_option(MODEL)
    await expect(ids).to_have_count(3)

    await page.locator("#requests").get_by_role("button", name="Pause").press("Enter")
    assert not await shown_after_two_looks("while-paused")
    await page.keyboard.press("Enter")
    await expect(ids.first).to_have_text("while-paused")
    await page.keyboard.press("Tab")
    assert not await shown_after_two_looks("while-focused")
    await expect(page.locator("#request-list summary").first).to_be_focused()
    await page.set_viewport_size(PHONE)
    assert not await overflows(page)


async def test_every_decision_and_a_trial_are_shown_and_the_change_is_copied(engine, serve, page):
    gateway = await serve(await engine())
    tuner, change = gateway.gateway.tuner, "engines:\n" + f"  - name: {'x' * 200}\n" * 30
    evidence = {"gain": 1.1, "gain_range": [1.05, 1.15], "requests": 400, "load": 12}
    for _ in range(8):
        tuner._journal.record(Decision("a", Action.KEEP, PLAIN, DRAFTING, "it gained", evidence))
    trial = {"engine": "a", "from": "plain", "to": "mtp-2", "phase": "comparing", "requests": 100}
    trial |= {"wanted_requests": 400, "seconds": 30, "timeout": 1800}
    report, advice = tuner.report() | {"trial": trial}, tuner.advice() | {"change": change}
    tuner.report, tuner.advice = lambda: report, lambda: advice
    await page.context.grant_permissions(["clipboard-read"])
    await page.goto(f"{gateway.url}/dashboard")

    await expect(page.locator("#tuner")).to_contain_text("8 changes kept, for +114.4% in all")
    await expect(page.locator(".trial")).to_contain_text(
        "100 of 400 requests · 30 s of at most 30 min"
    )
    await page.get_by_text("2 earlier decisions").click()
    await page.locator(".decision summary").nth(7).click()
    await expect(page.locator(".decision[open]")).to_contain_text("by +10.0% (+5.0% to +15.0%)")

    whole = "pre => pre.scrollHeight <= pre.clientHeight && pre.scrollWidth <= pre.clientWidth"
    assert await page.locator(".change pre").evaluate(whole)
    await page.get_by_role("button", name="Copy").click()
    assert (await page.evaluate("navigator.clipboard.readText()")).strip() == change.strip()


async def test_it_shows_each_slos_goodput(engine, serve, page):
    gateway = await serve(await engine(), slos=[{"name": "never", "ttft": 1e-9}])
    await gateway.chat(stream=True)
    await page.goto(f"{gateway.url}/dashboard")
    missed = "SLO never: 0.0% of the last minute's 1 request"
    await expect(page.locator("#notices .slo.warn")).to_contain_text(missed)
