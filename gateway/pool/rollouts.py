"""What separates the launched engines from the policy file, as steps that can each be undone."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from pydantic import TypeAdapter, ValidationError

from engines.launch.command import Launch, looks_secret
from engines.launch.flags import uses
from engines.launch.supervisor import Supervisor
from policies.settings import Setting

Launches = Mapping[str, Launch]  # by name
Edit = frozenset[tuple[str, str]]  # each flag, variable or key that changed, with its new value

STORED_VERSION = 1
_STORED = TypeAdapter(dict[str, Launch])


@dataclass(eq=False)
class Rollout:
    """An edit on one engine, or on several that trade GPUs or ports."""

    before: Launches  # the last good ones
    after: Launches
    started: dict[Supervisor, Setting] = field(default_factory=dict)
    load_time: float = 0.0  # seconds that the last good ones took; 0 if they never finished
    up_since: float | None = None
    passed: bool = False  # its probation

    @cached_property
    def edit(self) -> Edit:
        return _edit(self.before, self.after)

    @property
    def downloads(self) -> bool:
        """Whether it may have to fetch a checkpoint, which vLLM does in silence."""
        old, new = (
            {name for each in side.values() for name in (each.model, each.setting.drafter)}
            for side in (self.before, self.after)
        )
        return bool(new - old - {None}) or "--revision" in dict(self.edit)


@dataclass(frozen=True, slots=True)
class Rejection:
    rollout: Rollout
    file: Launches  # what the policy file asked for when it failed
    reason: str

    def bars(self, rollout: Rollout, pending: Collection[Rollout]) -> bool:
        """An edit that shares anything with the failed one may be tried only where that one was."""
        failed, tried = self.rollout.edit, self.rollout.before.keys()
        if not rollout.before or not rollout.edit & failed:
            return False
        unchanged = rollout.after == _only(self.file, rollout.after)
        can_try_there = any(tried & each.before.keys() and each.edit & failed for each in pending)
        return unchanged or (can_try_there and tried.isdisjoint(rollout.before))


def plan(declared: Launches, wanted: Launches) -> list[Rollout]:
    changed = [name for name in wanted if wanted[name] != declared.get(name)]
    leaving = [name for name in declared if name not in wanted]
    groups = {name: frozenset([name]) for name in [*leaving, *changed]}
    for new, old in product(changed, groups.keys() & declared):
        if _takes_place_of(wanted[new], declared[old], wanted.get(old)):
            joined = groups[new] | groups[old]
            groups |= dict.fromkeys(joined, joined)
    # A renamed engine is one that comes and one that leaves.
    coming = [name for name in changed if name not in declared and len(groups[name]) == 1]
    for pair in zip(coming, [name for name in leaving if len(groups[name]) == 1], strict=False):
        groups |= dict.fromkeys(pair, frozenset(pair))
    return [
        Rollout(_only(declared, names), _only(wanted, names))
        for names in dict.fromkeys(groups.values())
    ]


def _only(launches: Launches, names: Collection[str]) -> Launches:
    return {name: launch for name, launch in launches.items() if name in names}


def _takes_place_of(new: Launch, old: Launch, successor: Launch | None) -> bool:
    """Whether `new` needs a GPU or the port that `old` is to give up."""
    gpus = set(old.gpus) - set(successor.gpus if successor else ())
    port = None if successor and successor.port == old.port else old.port
    return bool(gpus & set(new.gpus)) or (port is not None and port == new.port)


def _edit(before: Launches, after: Launches) -> Edit:
    old, new = _values(before), _values(after)
    removed = {(key, "") for key in dict(old).keys() - dict(new).keys()}
    reordered = {("args", repr(each.args)) for each in after.values()}
    return frozenset((new - old) | removed or reordered) if after else frozenset()


def _values(launches: Launches) -> set[tuple[str, str]]:
    values = set()
    for launch in launches.values():
        keys = {each.name: getattr(launch, each.name) for each in dataclasses.fields(launch)}
        keys |= dict.fromkeys(("args", "env", "goal")) | {"log": launch.log.parent}
        pairs = [*keys.items(), *uses(launch.args), *launch.env.items()]
        values |= {(key, repr(value)) for key, value in pairs}
    return values


def to_stored(launches: Launches) -> object:
    """As JSON's values, without keys and without the variables that look like secrets."""
    bare = {
        name: dataclasses.replace(each, api_key=None, env=_variables(each, secret=False))
        for name, each in launches.items()
    }
    return _STORED.dump_python(bare, mode="json")


def from_stored(data: object) -> Launches:
    try:
        return _STORED.validate_python(data)
    except ValidationError:  # which would quote the file
        raise ValueError("it does not hold launches") from None


def with_secrets(stored: Launches, wanted: Launches) -> Launches:
    """Gives stored launches the secrets that the policy file has now."""
    whole = {}
    for name, each in stored.items():
        now = wanted.get(name) or next(iter(wanted.values()))
        env = {**each.env, **_variables(now, secret=True)}
        whole[name] = dataclasses.replace(each, api_key=now.api_key, env=env)
    return whole


def _variables(launch: Launch, secret: bool) -> dict[str, str]:
    return {name: value for name, value in launch.env.items() if looks_secret(name) == secret}
