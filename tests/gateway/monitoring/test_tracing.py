import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from gateway.config import load_config
from gateway.errors import UsageError
from tests.support.gateways import CHAT, policy, write_policy
from tests.support.scripted import answer
from tests.support.waiting import until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "v=1", "baggage": "user=1"}


@pytest.fixture
async def collector(engine, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return await engine(answer(b""))


async def first_export(collector):
    (sent, *_) = await until(lambda: collector.requests)
    assert sent.path == "/v1/traces"
    assert b"canary" not in sent.body
    return ExportTraceServiceRequest.FromString(sent.body).resource_spans[0]


def attributes(holder):
    return {each.key: each.value.ListFields()[0][1] for each in holder.attributes}


async def test_without_spans_trace_headers_reach_the_engine_unchanged(engine, serve):
    only = await engine()
    await (await serve(only)).chat(headers=HEADERS)
    assert HEADERS.items() <= only.requests[0].headers.items()


async def test_a_span_stands_between_the_clients_and_the_engines(engine, serve, collector):
    only = await engine()
    gateway = await serve(only, tracing={"endpoint": collector.url})
    await gateway.chat("canary", HEADERS | {"x-request-id": "mine"}, stream=True)

    export = await first_export(collector)
    (span,) = export.scope_spans[0].spans
    assert attributes(export.resource)["service.name"] == "draftgate"
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
        f"POST {CHAT}",
        TRACE,
        PARENT,
    )
    expected = {
        "draftgate.request_id": "mine",
        "draftgate.engine": "a",
        "http.response.status_code": 200,
    }
    assert expected.items() <= attributes(span).items()
    assert attributes(span)["gen_ai.usage.output_tokens"] > 0
    passed_on = HEADERS | {"traceparent": f"00-{TRACE}-{span.span_id.hex()}-01"}
    assert passed_on.items() <= only.requests[0].headers.items()


async def test_sampling_leaves_the_clients_choice_and_a_failure_is_marked(engine, serve, collector):
    only = await engine(answer({"error": {}}, 500))
    gateway = await serve(only, tracing={"endpoint": f"{collector.url}/v1/traces", "sample": 0})
    await gateway.chat()
    await gateway.chat(headers=HEADERS)
    (span,) = (await first_export(collector)).scope_spans[0].spans
    assert (span.trace_id.hex(), span.status.code) == (TRACE, Status.STATUS_CODE_ERROR)
    assert not int(only.requests[0].headers["traceparent"][-2:], 16) & 1


async def test_a_collector_that_is_away_costs_no_request(engine, serve, collector, monkeypatch):
    monkeypatch.setattr("gateway.monitoring.tracing._EXPORT_TIMEOUT", 0.1)
    await collector.stop()
    gateway = await serve(await engine(), tracing={"endpoint": collector.url})
    assert {(await gateway.chat()).status_code for _ in range(5)} == {200}


def test_asking_for_spans_without_the_extra_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http", None)
    contents = policy([{"url": "127.0.0.1:1"}], tracing={"endpoint": "127.0.0.1:4318"})
    with pytest.raises(UsageError, match=r"tracing\.endpoint: .*\[otel\]"):
        load_config(write_policy(tmp_path, contents))
