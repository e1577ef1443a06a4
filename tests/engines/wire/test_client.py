import asyncio
import contextlib
import socket
import ssl
import subprocess

import pytest

from engines.wire import client
from engines.wire.client import Client, EngineError
from gateway.config import load_config
from gateway.errors import UsageError
from tests.support.gateways import policy, write_policy
from tests.support.scripted import ScriptedEngine


@pytest.mark.parametrize(("within", "sent"), [(60, 2), (0, 1)])
async def test_a_post_is_resent_only_if_a_reused_connection_closes_at_once(
    engine, monkeypatch, within, sent
):
    async def drop_the_first(exchange):
        await (exchange.reply({}) if len(a.requests) > 1 else asyncio.sleep(0, exchange.drop()))

    monkeypatch.setattr(client, "RESEND_WITHIN", within)
    a = await engine(drop_the_first)
    with contextlib.closing(Client(a.url)) as connections:
        await connections.fetch("/health")
        with contextlib.nullcontext() if within else pytest.raises(EngineError, match="closed"):
            await connections.fetch("/v1/completions", b"{}")
    assert len(a.requests) == sent


async def test_connections_have_tcp_keep_alive(engine):
    with contextlib.closing(Client((await engine()).url)) as connections:
        await connections.fetch("/health")
        tcp = connections.idle[0]._transport.get_extra_info("socket")
        assert tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 3


def self_signed(folder, name):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -out {name}.crt -keyout {name}.key"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


async def test_an_engine_is_reached_with_a_private_ca_and_a_client_certificate(
    stack, serve, tmp_path
):
    self_signed(tmp_path, "engine")
    self_signed(tmp_path, "gateway")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "gateway.crt")
    context.load_cert_chain(tmp_path / "engine.crt", tmp_path / "engine.key")
    context.verify_mode = ssl.CERT_REQUIRED
    a = await ScriptedEngine().start(ssl=context)
    stack.push_async_callback(a.stop)
    tls = {"ca_bundle": "engine.crt", "certificate": "gateway.crt", "key": "gateway.key"}
    url = f"https://127.0.0.1:{a.port}"
    for given, status in [(tls, 200), ({"ca_bundle": "engine.crt"}, 503), (None, 503)]:
        assert (await (await serve({"url": url, "tls": given})).chat()).status_code == status


@pytest.mark.parametrize(
    ("url", "tls", "complaint"),
    [
        ("https://a", {"ca_bundle": "missing.pem"}, "ca_bundle: no such file"),
        ("https://a", {"certificate": "policy.yaml"}, "PEM"),
        ("https://a", {"key": "policy.yaml"}, "needs its `certificate`"),
        ("http://a", {}, "https"),
    ],
)
def test_tls_files_that_cannot_be_used_are_refused_with_the_cause(tmp_path, url, tls, complaint):
    with pytest.raises(UsageError, match=complaint):
        load_config(write_policy(tmp_path, policy([{"url": url, "tls": tls}])))
