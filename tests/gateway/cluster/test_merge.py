"""Seeded properties of the merge: whatever fails and in whatever order, everything counts once."""

from collections import Counter
from itertools import count
from random import Random
from time import monotonic as now

import pytest

from gateway.access import Access
from gateway.cluster.state import batches
from gateway.cluster.state.batches import Inbox, Outbox
from gateway.cluster.state.learning import Learning
from gateway.cluster.state.presence import Peers
from gateway.cluster.state.redis_store import RedisStore
from gateway.cluster.state.replication import Replication
from gateway.config import Config
from gateway.pool.fleet import Fleet
from policies.estimation.engines import Engine
from policies.requests import Outcome, Request
from policies.routing.router import Router
from policies.settings import Setting

KEY = {"name": "app", "key": "secret", "tokens_per_minute": 1}  # so it never visibly refills
CONFIG = Config(version=1, engines=[{"name": "a", "model": "m"}], auth={"api_keys": [KEY]})


class Ledger(Router):
    """A router that lists what it has learned. An observation's prompt size is its name."""

    def __init__(self):
        super().__init__(Random(0))
        self.names = []
        self.engine = Engine("a", "plain", Setting())
        self.add(self.engine)

    def observe(self, name):
        placement = self.route(Request("", "m", "chat", prompt_tokens=name), [self.engine], 0.0)
        return self.finish(placement, Outcome(20, 0.2), 0.2)

    def learn(self, observation, now):
        super().learn(observation, now)
        self.names.append(observation.prompt_tokens)

    def dump(self):
        return super().dump() | {"names": list(self.names)}

    def load(self, data):
        super().load(data)
        self.names = list(data["names"])


class Flaky(RedisStore):
    loses = None

    async def exchange(self, offer):
        if self.loses != "request":
            news = await super().exchange(offer)
        if self.loses:
            raise ConnectionError(f"the {self.loses} was lost")
        return news


class Replica:
    def __init__(self, url, name):
        self.router, self.own = Ledger(), set()
        fleet, self.store = Fleet(self.router, print), Flaky(url, "pool", name)
        peers = Peers(fleet, Access(CONFIG))
        self.learning = Learning(self.router, peers)
        self.replication = Replication(self.store, self.learning, peers, fleet, lambda *_: None)

    def observe(self, name):
        self.own.add(name)
        self.router.learn(observation := self.router.observe(name), 0.0)
        self.learning.share(observation)

    async def step(self, loses=None):
        self.store.loses = loses
        return await self.replication.step()


async def back_up(client):
    return {key: await client.dump(key) for key in await client.keys()}


async def restore(client, backup):
    await client.flushall()
    for key, value in backup.items():
        await client.restore(key, 0, value) if value else None


async def settle(replicas):
    for _ in range(4):
        for replica in replicas:
            while await replica.step():
                pass


async def test_each_observation_is_learned_once_everywhere(redis):
    names, warmed = count(1), 0
    for seed in range(15):
        rng, backup = Random(seed), {}
        await redis.client.flushall()
        replicas = [Replica(redis.url, f"r{next(names)}") for _ in range(3)]
        for _ in range(120):
            at, draw = rng.randrange(3), rng.random()
            if draw < 0.3:
                for _ in range(rng.choice([1, 1, 3, 3, 10, 10, 10, 300]) if seed % 5 == 0 else 2):
                    replicas[at].observe(next(names))
            elif draw < 0.8:
                await replicas[at].step(rng.choice([None, None, None, "request", "reply"]))
            elif draw < 0.88:  # the snapshot's interval passes
                await redis.client.delete("draftgate:{pool}:v1:turn")
            elif draw < 0.91:
                backup = await back_up(redis.client)
            elif draw < 0.95:  # it is emptied, or fails over to an older copy
                await restore(redis.client, rng.choice([{}, backup]))
            else:  # a replica crashes, and a new one takes its place
                await replicas[at].store.close()
                replicas[at] = Replica(redis.url, f"r{next(names)}")
                await replicas[at].step()
        await settle(replicas)
        everything = set().union(*(replica.own for replica in replicas))
        for replica in replicas:
            learned = Counter(replica.router.names)
            assert set(learned.values()) == {1}, f"seed {seed}: some were learned twice"
            assert everything <= learned.keys(), f"seed {seed}: some were lost"
            warmed += replica.learning.loaded
            await replica.store.close()
    assert warmed > 5, "too few newcomers met a snapshot for that to have been tested"


async def test_a_replica_that_leaves_in_order_hands_over_all_that_it_learned(redis):
    leaver, other = Replica(redis.url, "leaver"), Replica(redis.url, "other")
    await settle([leaver, other])
    assert other.replication.replicas == 1
    for name in range(600):
        leaver.observe(name)
    await leaver.replication.close()
    await settle([other])
    assert (other.router.names, other.replication.replicas) == (list(range(600)), 0)
    await other.store.close()


def test_a_full_outbox_drops_its_oldest_batches_and_goes_on():
    outbox, inbox = Outbox("a"), Inbox("b")
    for _ in range(batches.KEPT + 10):
        outbox.add([], {})
    unsent, last = outbox.unsent(3)
    assert ([inbox.take("1-0", entry).number for entry in unsent], last) == ([11, 12, 13], 13)


@pytest.mark.parametrize("seed", range(10))
def test_use_of_a_quota_is_counted_once_in_every_worker_of_every_replica(seed):
    rng = Random(seed)
    names = ["lead 1", "lead 2", "lead 3", "worker 1a", "worker 1b", "worker 2a"]
    access = {name: Access(CONFIG) for name in names}
    peers = {name: Peers(Fleet(Router(rng), print), access[name]) for name in names}
    quotas = {name: access[name].quotas["app"] for name in names}
    bus = {}

    def talk(name):
        if name.startswith("lead"):
            bus[name] = peers[name].tell("replicas")
            peers[name].hear("replicas", {k: v for k, v in bus.items() if k != name})
        else:
            lead = peers[f"lead {name[-2]}"]
            lead.hear(name, {name: peers[name].tell("lead")})
            peers[name].hear("lead", {"lead": lead.tell(name)})

    def settle():
        for name in names * 4:
            talk(name)

    settle()
    spent = 0
    for _ in range(300):
        if rng.random() < 0.5:
            talk(rng.choice(names))
        else:
            quota, tokens = quotas[rng.choice(names)], rng.randint(1, 50) * 1000
            quota.tokens.spend(tokens, now())
            quota.in_flight, spent = rng.randrange(5), spent + tokens
    settle()
    in_flight = sum(quota.in_flight for quota in quotas.values())
    for quota in quotas.values():
        assert quota.tokens.level(now()) == pytest.approx(spent, abs=10)
        assert quota.in_flight + quota.elsewhere == in_flight
