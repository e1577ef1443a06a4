import asyncio
import io
import json
import os
import pty
import re
import signal
import subprocess

import pytest
from rich.console import Console

from engines.launch.process import free_port
from gateway.cli.remote import KEY_VARIABLE, Remote
from gateway.cli.status.overview import picture
from gateway.errors import UsageError
from tests.support.gateways import DRAFTGATE
from tests.support.waiting import until


async def status(*flags):
    command = [DRAFTGATE, "status", *flags]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


async def ask(url, key_file=None):
    with Remote(url, key_file) as remote:
        return await asyncio.to_thread(remote.get, "/admin/state", "engines")


async def test_status_gives_the_verdict_the_engines_and_why_requests_went_where(judged):
    gateway = await judged()
    await gateway.chat(headers={"x-request-id": "[bold]x[/bold]:smile:"})
    text, as_json = await asyncio.gather(
        status("--gateway", gateway.url), status("--gateway", gateway.url, "--json")
    )
    assert text.returncode == 0, text.stderr
    for part in ("Speculation is paying", "(measured)", "dflash-3", "tool_use", "Advice", "Tuner"):
        assert part in text.stdout
    (line,) = [each for each in text.stdout.splitlines() if "[bold]x[/bold]:smile:" in each]
    assert "next in turn" in line
    assert json.loads(as_json.stdout)["verdict"]["payoff"] == "pays"


async def test_status_gives_each_draft_length_its_mode_and_why_a_plugin_stands_aside(lengths):
    text = (await status("--gateway", lengths.url)).stdout
    assert re.search(r"^b +dflash-live +up +0 +[1-7]\.\d +live ", text, re.M)
    assert re.search(r"^c +dflash-live +up +0 +2\.0 +pinned ", text, re.M)
    assert re.search(r"as the plugin measures it: b [\d.]+ ms$", text, re.M)
    assert f"d: {(await lengths.engines())['d']['warnings'][0]}" in text


async def test_no_text_from_a_gateway_can_steer_the_terminal(busy):
    gateway = await busy()
    state = (await gateway.http.get("/admin/overview")).json()
    state |= (await gateway.http.get("/admin/requests")).json()
    decision = dict.fromkeys(("engine", "action", "from", "to", "reason"), "x")
    state["tuning"]["decisions"] = [decision | {"time": 0}]
    state["warnings"] = ["x"]

    def taint(value):
        if isinstance(value, dict):
            return {key: taint(each) for key, each in value.items()}
        if isinstance(value, list):
            return [taint(each) for each in value]
        return f"{value}\x1b[2J\x9b\u202e[/]" if isinstance(value, str) else value

    Console(file=(out := io.StringIO()), width=400).print(picture(taint(state)))
    assert all(line.isprintable() for line in out.getvalue().split("\n"))
    assert r"a\x1b[2J\x9b\u202e[/]" in out.getvalue()


async def test_watch_outlasts_a_gateway_that_goes_away_and_ends_on_ctrl_c(engine, serve, stack):
    gateway = await serve(await engine())
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    command = [DRAFTGATE, "status", "--gateway", gateway.url, "--watch", "--interval", "0.1"]
    env = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env)
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(terminal, "wb"):
        shown = bytearray()

        def shows(text):
            shown.extend(reader.read(1 << 16) or b"")
            return text in shown

        try:
            await until(lambda: shows(b"Waiting for traffic"), 60)
            await stack.aclose()
            await until(lambda: shows(b"DISCONNECTED"))
            process.send_signal(signal.SIGINT)
            await until(lambda: shows(b"\x1b[?1049l"))  # it leaves the alternate screen
            await until(lambda: shows(b"") and process.poll() is not None)
            assert not shows(b"Traceback")
        finally:
            process.kill()


async def test_a_gateway_that_is_not_there_is_said_in_a_line():
    done = await status("--gateway", f"127.0.0.1:{free_port()}")
    assert done.returncode == 2
    assert done.stderr.startswith("error: can't reach a gateway at http://127.0.0.1:")
    assert done.stderr.count("\n") == 1


async def test_a_url_works_however_it_was_copied_and_an_engines_is_told_apart(engine, serve):
    only = await engine(lambda exchange: exchange.reply({"detail": "Not Found"}, 404))
    gateway = await serve(only)
    for url in (f"{gateway.url}/v1/", f"{gateway.url}/dashboard#x", f" 127.0.0.1:{gateway.port}"):
        assert (await ask(url))["engines"]
    with pytest.raises(UsageError, match="not a draftgate gateway"):
        await ask(only.url)
    with pytest.raises(UsageError, match="no credentials") as refusal:
        await ask(f"http://me:canary@127.0.0.1:{gateway.port}")
    assert "canary" not in str(refusal.value)


async def test_the_admin_key_comes_from_a_variable_or_a_file(engine, serve, tmp_path, monkeypatch):
    gateway, file = await serve(await engine(), auth={"admin_key": "right"}), tmp_path / "key"
    with pytest.raises(UsageError, match=f"needs its admin key.*{KEY_VARIABLE}"):
        await ask(gateway.url)
    monkeypatch.setenv(KEY_VARIABLE, "right")
    assert await ask(gateway.url)
    monkeypatch.setenv(KEY_VARIABLE, "wrong")
    with pytest.raises(UsageError, match="refused this admin key"):
        await ask(gateway.url)
    with pytest.raises(UsageError, match="key: can't be read"):
        await ask(gateway.url, file)
    for encoding in ("ascii", "utf-8-sig", "utf-16"):
        file.write_text("right\r\n", encoding)
        assert await ask(gateway.url, file)
    for text in ("", "two words"):
        file.write_text(text)
        with pytest.raises(UsageError, match="must hold only the admin key"):
            await ask(gateway.url, file)
