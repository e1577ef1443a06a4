"""A served gateway's tuner, as an operator sees and commands it."""

from tests.support.waiting import until


def report(gateway):
    return gateway.gateway.tuner.report()


def story(gateway):
    return [(each["action"], each["to"]) for each in reversed(report(gateway)["decisions"])]


async def decided(gateway, action):
    def latest():
        return next((e for e in report(gateway)["decisions"] if e["action"] == action), None)

    return await until(latest, 60)


async def in_phase(gateway, phase):
    await until(lambda: (report(gateway)["trial"] or {}).get("phase") == phase, 60)


async def waits_for(gateway, words):
    await until(lambda: words in (report(gateway)["waiting"] or ""), 60)


async def order(gateway, verb, **body):
    return (await gateway.http.post(f"/admin/tuning/{verb}", json=body)).raise_for_status().json()
