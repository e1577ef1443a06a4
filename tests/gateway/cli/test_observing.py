"""`status` and `advise` with no gateway: from engines, and from a real Prometheus."""

import asyncio
import contextlib
import json
import subprocess
from functools import partial

import httpx
import pytest
from typer.testing import CliRunner

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.launch.process import free_port
from gateway.cli import build_app
from gateway.cli.observing.engines import Observed
from gateway.errors import UsageError
from gateway.tasks import background
from policies.settings import Setting
from tests.support.gateways import CHAT, ROOT, chat
from tests.support.programs import require
from tests.support.situations import DENSE, mtp
from tests.support.waiting import until


async def run(command, *flags, as_json=True):
    words = [command, *map(str, flags), *["--json"] * as_json]
    app = build_app(["status", "advise"])
    done = await asyncio.to_thread(CliRunner().invoke, app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if as_json else done.stdout


@pytest.fixture
async def fleet(stack):
    """A plain engine and one with drafts of 1 token, each kept busy by four users of its own."""
    options = [Options(DENSE, each, time_scale=0.1) for each in (Setting(), mtp(1))]
    engines = [await stack.enter_async_context(emulate(each)) for each in options]
    http = await stack.enter_async_context(httpx.AsyncClient(verify=False, trust_env=False))
    body = chat(model=DENSE, simulated={"workload": "math", "output_tokens": 200})

    def user(engine):
        async def ask():
            while True:
                await http.post(engine.url + CHAT, json=body)

        return ask

    await stack.enter_async_context(background(*map(user, engines * 4)))
    await until(lambda: all(each.simulated.counters().finished for each in engines))
    return engines


def check(found, fleet):
    profile = fleet[1].simulated.profile
    plain, drafting = sorted(found["engines"], key=lambda each: each["drafts"])
    assert (plain["tokens_per_step"], plain["per_position"], plain["setting"]) == (1, [], "plain")
    assert drafting["tokens_per_step"] == pytest.approx(1 + drafting["per_position"][0], rel=0.03)
    assert 1.8 < drafting["tokens_per_step"] <= 2
    assert drafting["step_time"] == pytest.approx(0.1 * profile.step_time(4, 400), rel=0.15)
    assert 1 < drafting["running"] <= 4
    assert found["models"][0]["speedup"]["low"] > 1


async def test_status_and_advice_come_from_the_engines_metrics(fleet):
    urls, gone = [each.url for each in fleet], f"127.0.0.1:{free_port()}"
    check(await run("status", "--engine", *urls, "--seconds", 1.5), fleet)
    text = await run(
        "status", "--engine", urls[1], "--engine", gone, "--seconds", 0.2, as_json=False
    )
    assert f"{urls[1]}  drafter-1" in text and gone in text and "not known without a plain" in text
    assert "give --engine METHOD=URL" in text
    advice = await run("advise", "--engine", f"mtp={urls[1]}", "--seconds", 1)
    assert (advice["direction"], advice["pool"][0]["method"]) == ("longer", "mtp")
    assert f"({min(advice['probability'], 0.99):.0%})" in advice["summary"]
    assert (
        f'"num_speculative_tokens": {advice["pool"][0]["num_speculative_tokens"]}'
        in advice["change"]
    )


async def test_engines_with_a_standing_queue_are_short_of_capacity(stack):
    engine = await stack.enter_async_context(emulate(Options(DENSE, mtp(2), batch_limit=2)))
    http = await stack.enter_async_context(httpx.AsyncClient(verify=False, trust_env=False))
    body = chat(model=DENSE, simulated={"output_tokens": 4000})
    ask = partial(http.post, engine.url + CHAT, json=body, timeout=None)
    async with background(*[ask] * 7):
        await until(
            lambda: (len(engine.simulated.running), len(engine.simulated.waiting)) == (2, 5)
        )
        advice = await run("advise", "--engine", engine.url, "--seconds", 0.2)
    assert advice["summary"].startswith("They are short of capacity, by about 3 engines.")


async def test_an_idle_plain_engine_is_a_baseline_and_each_setting_gets_a_paragraph(stack, fleet):
    options = [Options(DENSE, each, time_scale=0.1) for each in (Setting(), mtp(3))]
    idle = [await stack.enter_async_context(emulate(each)) for each in options]
    body = chat(model=DENSE, simulated={"workload": "math", "output_tokens": 350})
    async with httpx.AsyncClient(verify=False, trust_env=False) as http:
        await asyncio.gather(*(http.post(each.url + CHAT, json=body) for each in idle * 8))
    found = await run("status", "--engine", idle[0].url, fleet[1].url, "--seconds", 0.5)
    assert [each["since_start"] for each in found["engines"]] == [True, False]
    speedup = found["models"][0]["speedup"]
    assert (speedup["baseline"], speedup["basis"]) == ("plain_engine", "estimated")
    assert 1 < speedup["value"] < 2
    flags = "--engine", idle[1].url, fleet[1].url, "--seconds", 0.2, "--target", DENSE
    text = await run("advise", *flags, as_json=False)
    assert text.count(f"{DENSE}: ") == text.count("taken to be of one drafter") == 2


async def test_an_idle_engine_shows_its_totals_and_is_asked_only_for_metrics(stack):
    page, asked = (ROOT / "tests/captures/spec_metrics.txt").read_bytes(), []

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                asked.append(head.split(b" HTTP")[0])
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(page), page))

    server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1"))
    url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    (found,) = (await run("status", "--engine", url, "--seconds", 0.1))["engines"]
    assert set(asked) == {b"GET /metrics"}
    assert (found["since_start"], found["drafts"], found["setting"]) == (True, 241, "drafter-3")
    assert found["tokens_per_step"] == pytest.approx((1505 - 43) / 1041)
    assert found["step_time"] == pytest.approx(209.04 / 1041, rel=1e-3)


def test_only_verified_tokens_count_under_adaptive_verification():
    def page(scale):
        counts = {"drafts_total": 100, "draft_tokens_total": 200, "verified_tokens_total": 90}
        counts |= {"accepted_tokens_total": 72}
        for kind, at, count in (("accepted", 0, 60), ("accepted", 1, 12), ("verified", 0, 70)):
            counts[f'{kind}_tokens_per_pos_total{{position="{at}"}}'] = count
        lines = [f"vllm:spec_decode_num_{name} {scale * count}" for name, count in counts.items()]
        return "\n".join([*lines, f"vllm:generation_tokens_total {scale * 172}"]).encode()

    engine = Observed("e")
    for number in (1, 2):
        engine.read(page(number), number, number)
    work = engine.work
    assert (work.accepted / work.drafted, work.per_position) == (0.8, [0.6, 0.12])


async def test_the_same_figures_come_from_a_real_prometheus(fleet, tmp_path):
    targets = [each.url.removeprefix("http://") for each in fleet]
    job = {"scrape_interval": "250ms", "static_configs": [{"targets": targets}]}
    jobs = [job | {"job_name": name} for name in ("vllm", "again")]
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": jobs}))
    url = f"127.0.0.1:{free_port()}"
    command = [require("prometheus"), f"--web.listen-address={url}", "--storage.tsdb.path=data"]
    command.append("--config.file=prometheus.yml")
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:

            async def scraped():
                with contextlib.suppress(UsageError):
                    found = await run("status", "--prometheus", url, "--since", "30s")
                    return sum(each["requests"] >= 20 for each in found["engines"]) == 2 and found
                return await asyncio.sleep(0.5)

            check(await until(scraped, 60), fleet)
            week = await run("status", "--prometheus", url, "--since", "7d")
            assert week["seconds"] < 100 and all(each["requests"] for each in week["engines"])
            flags = "--prometheus", url, "--seconds", 30, "--match", 'job="vllm"'
            advice = await run("advise", *flags, "--engine", f"mtp={targets[1]}")
            assert (advice["direction"], advice["engines"]) == ("longer", [targets[1]])
            for wrong, words in (
                (("--since", "2020-01-01", "--until", "2020-01-02T09:00Z"), "no vLLM series"),
                (("--match", 'job=~"("'), "refused the query"),
                (("--match", 'job="a"} or {x="y"'), "label matchers"),
                (("--since", "yesterday"), "takes a time like"),
                (("--since", "1h", "--until", "2h"), "must be before"),
            ):
                with pytest.raises(UsageError, match=words):
                    await run("status", "--prometheus", url, *wrong)
        finally:
            process.kill()
    with pytest.raises(UsageError, match="is not a Prometheus"):
        await run("status", "--prometheus", fleet[0].url)
    with pytest.raises(UsageError, match="can't read"):
        await run("status", "--engine", url)
