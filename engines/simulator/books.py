"""Keeps a simulated pool's accounts as the gateway does: from the engines' counters alone."""

from collections import defaultdict
from functools import partial

from engines.simulator.live import LiveEngine
from engines.simulator.profiles import expected_costs
from engines.simulator.simulation import Simulation
from policies.accounting import ledger
from policies.accounting.comparisons import Comparer, Stint
from policies.accounting.holdout import Holdout
from policies.accounting.work import Work
from policies.settings import Setting

_LOOK, _LOOKS = 1.0, 6  # seconds between looks, and looks in an entry; as in the gateway


class Books:
    """Without `published`, the target is taken for a model that nobody has measured."""

    def __init__(self, run: Simulation, holdout: Holdout | None = None, published: bool = False):
        self.entry: ledger.Entry = defaultdict(float)  # clear it to begin a period
        self.comparer = Comparer(expected_costs(run.target, Setting()) if published else None)
        self._ledger = ledger.Ledger(self.comparer)
        self._run, self._holdout, self._published = run, holdout, published
        self._totals = {name: slot.model.totals() for name, slot in run.slots.items()}
        self._stints: dict[str, Stint] = {}
        self._looks = 0
        run.every(_LOOK, self._look)

    def _look(self) -> None:
        run = self._run
        for name, slot in run.slots.items():
            before, self._totals[name] = self._totals[name], slot.model.totals(run.now)
            work = Work.between(before, self._totals[name], _LOOK) or Work()
            self._stints[name] = self._stint(name, work).after(self._stints.get(name))
        self._looks += 1
        if self._looks % _LOOKS == 0:
            self.comparer.learn(self._stints.values(), run.now)
            entry, _ = self._ledger.price(self._stints.values())
            for key, value in entry.items():
                self.entry[key] += value
            self._stints = {}
        self._hold_out()

    def _stint(self, name: str, work: Work) -> Stint:
        model = self._run.slots[name].model
        setting = model.profile.setting
        control = model.control if isinstance(model, LiveEngine) else None
        return Stint(
            name,
            work,
            plain=not setting.speculates,
            pinned=bool(control and control.pinned is not None),
            held_out=name in self._run.router.held_out,
            published=partial(expected_costs, self._run.target, setting)
            if self._published
            else None,
            step_times=control.rule.step_times() if control and control.pinned is None else {},
        )

    def _hold_out(self) -> None:
        run, slots = self._run, self._run.slots
        settings = {name: slot.model.profile.setting for name, slot in slots.items()}
        able = [name for name, each in settings.items() if not each.speculates]
        able = able or [name for name, each in settings.items() if each.live]
        spell = self._holdout and self._holdout.at(run.now, able, len(slots))
        run.router.held_out = {spell.engine} if spell else set()
        if spell and isinstance(model := slots[spell.engine].model, LiveEngine):
            model.control.configure({"length": 0, "seconds": spell.seconds_left})
