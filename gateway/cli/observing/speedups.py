"""The speedup of observed engines, found as the gateway finds it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from engines.launch import catalog
from engines.simulator.profiles import expected_costs
from gateway.cli.observing.engines import Observed
from gateway.monitoring.counts import total
from policies.accounting import ledger
from policies.accounting.comparisons import Comparer, Stint
from policies.accounting.work import Work
from policies.settings import Setting

_TOGETHER = 6.0  # seconds of work that are priced as one


def speedup_of(engines: Sequence[Observed]) -> ledger.Speedup:
    """They serve one model, and are taken to be alike but for their settings."""
    found = catalog.find(engines[0].model or "")
    target = found.model if found else ""
    # Totals since the start can't be set beside the last seconds of another engine.
    engines = [each for each in engines if not each.since_start] or engines
    longest = max((work.seconds for each in engines for work in each.works.values()), default=0)
    together = max(round(_TOGETHER / (longest or 1)), 1)
    stretches: defaultdict[int, dict[str, Stint]] = defaultdict(dict)
    for engine in engines:
        setting, length = engine.setting, engine.counters and engine.counters.length
        for number, work in engine.works.items():
            stint = Stint(
                engine.name,
                Work().add(work),
                plain=not setting.speculates,
                published=partial(expected_costs, target, setting),
                step_times=length.step_times if length else {},
            )
            stints = stretches[number // together]
            stints[engine.name] = stint.after(stints.get(engine.name))
    comparer = Comparer(expected_costs(target, Setting()))
    for stints in stretches.values():
        comparer.learn(stints.values(), 0.0)
    pricing = ledger.Ledger(comparer)
    entries = (pricing.price(stretches[number].values())[0] for number in sorted(stretches))
    return ledger.speedup(total(entries))
