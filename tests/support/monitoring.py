"""Reading what a gateway shows its operators."""

import time

from prometheus_client.parser import text_string_to_metric_families

from engines.emulator.options import Options
from engines.emulator.server import emulate
from policies.requests import WORKLOADS
from policies.settings import Setting
from tests.support.captures import MODEL
from tests.support.waiting import until

PLAIN, DRAFTING = Setting(), Setting("dflash", 3)


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def find(self, name, **labels):
        named = (each for each in self.samples if each.name == f"draftgate_{name}")
        return [each for each in named if labels.items() <= each.labels.items()]

    def sum(self, name, **labels):
        found = self.find(name, **labels)
        assert found, f"no series {name} {labels}"
        return sum(each.value for each in found)

    def values_of(self, label):
        return {each.labels[label] for each in self.samples if label in each.labels}


async def scrape(gateway):
    return Scrape((await gateway.http.get("/metrics")).raise_for_status().text)


async def emulated(stack, setting, scale=0.002, **options):
    """The policy file's entry for a new emulated engine."""
    options = Options(MODEL, setting, scale, "google/gemma-4-31B-it", context=2048, **options)
    engine = await stack.enter_async_context(emulate(options))
    return {"url": engine.url, "speculative": setting.to_config()}


async def send_each_workload(gateway, rounds):
    for workload in WORKLOADS:
        for _ in range(rounds):
            reply = await gateway.chat(headers={"x-draftgate-workload": workload}, max_tokens=200)
            assert reply.status_code == 200, reply.text


async def send_mix(gateway, rounds=8):
    """Send each workload so many times in a row, and wait until the history has counted them."""
    history = gateway.gateway.monitoring.history
    await until(lambda: history.recent()["seconds"])
    before = round(history.recent()["requests_per_second"] * history.recent()["seconds"])
    await send_each_workload(gateway, rounds)

    def counted():
        recent = history.recent()
        return recent["requests_per_second"] * recent["seconds"] > before + 4 * rounds - 0.5

    await until(counted)


async def caught_up(gateway):
    """The report, once the accounts have every token that the engines made."""
    upstreams, now = gateway.gateway.fleet.upstreams.values(), time.monotonic()
    await until(lambda: all((each.monitor.scraped_at or 0) > now for each in upstreams))
    return (await gateway.http.get("/admin/report")).raise_for_status().json()
