"""Decides which settings a sweep measures, and on which engines."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from engines.files import printable
from engines.launch import catalog, recipes
from engines.launch.catalog import canonical_method
from engines.launch.command import Launch
from engines.launch.preflight.machine import this_machine
from engines.plugin.graphs import SCHEDULE_KEY
from engines.sweep.subjects import Subject, identify, line_up, share_launches
from gateway.cli.console import say
from gateway.cli.observing.engines import parse_engine
from gateway.config import Config
from gateway.errors import UsageError
from policies.lengths.rule import draft_lengths
from policies.settings import PLAIN, Setting


@dataclass(frozen=True, slots=True)
class Choices:
    """The command line's word on what to measure."""

    config: Config | None
    target: str | None
    urls: Sequence[str]
    methods: Sequence[str]
    lengths: Sequence[int] | None  # empty: all that are worth trying; None: not said
    gpus: tuple[int, ...]
    logs: Path
    one_launch: bool = True  # for all lengths of a method
    draft_model: str | None = None

    async def subjects(self) -> list[Subject]:
        """The baseline first. Raises UsageError if there is none, or nothing to compare it with."""
        running = await self._running()
        launches = self._launches()
        can_pin = any(each.setting.live for each in running)
        chooses = self.methods or self.draft_model or (self.lengths is not None and not can_pin)
        if not launches and chooses:
            raise UsageError(
                "--draft-model, --method and --lengths choose what to launch. A running engine can "
                "change only its length, and only with the live-length plugin. To name a running "
                "engine's method, write --engine ngram=URL."
            )
        machine = this_machine()
        launched = [Subject.launched(each, machine) for each in self._to_launch(launches)]
        subjects = line_up(one for each in [*launched, *running] for one in self._with_pins(each))
        subjects = share_launches(subjects, machine, self.one_launch)
        if not subjects:
            raise UsageError(f"none of the engines serves --target {self.target}")
        problems = "".join(f"\n  {each.problem}" for each in subjects if each.problem)
        if subjects[0].setting.speculates or subjects[0].problem:
            raise UsageError(f"a sweep needs a plain engine that runs, as its baseline{problems}")
        if len(subjects) == 1:
            raise UsageError("there is no speculating engine to compare with the plain one")
        first = subjects[0]
        for other in subjects:
            same = other.target == first.target or other.served_as == first.served_as
            if not same and not other.problem:
                raise UsageError(
                    f"the engines serve {first.target} and {other.target}, and a sweep is of one "
                    "model; choose it with --target"
                )
        return subjects

    def candidates(self, *names: str) -> list[Setting]:
        """Those of `tuning.candidates` that speculate for a model of these names."""
        listed = self.config.tuning.candidates if self.config else ()
        own = [each for each in listed if each.target in (None, *names)]
        return [setting for each in own for setting in each.settings if setting.speculates]

    async def _running(self) -> list[Subject]:
        key = os.environ.get("VLLM_API_KEY", "").strip() or None
        if key and not re.fullmatch(r"[!-~]+", key):
            raise UsageError("VLLM_API_KEY must be printable ASCII with no spaces")
        asked = [identify(*parse_engine(each), key, self.gpus) for each in self.urls]
        if config := self.config:
            asked += [
                identify(
                    each.url,
                    each.setting,
                    config.engine_key(each),
                    each.gpus,
                    each.tls.files if each.tls else None,
                )
                for each in config.engines
                if each.url
            ]
        found = await asyncio.gather(*asked)
        return [each for each in found if each.problem or self._wanted(each.target, each.served_as)]

    def _wanted(self, *names: str) -> bool:
        if self.target is None:
            return True
        known = catalog.find(self.target)
        return any(name == self.target or (known and catalog.find(name) is known) for name in names)

    def _launches(self) -> list[Launch]:
        """The engines to take flags and settings from."""
        if self.config:
            launches = self.config.launches
            return [each for each in launches if self._wanted(each.model, *each.served_models)]
        if self.urls or not self.target:
            return []
        recipe = _recipe(self.target, len(self.gpus) or None, note=True)
        return [recipe.launch(self.logs)]

    def _with_pins(self, subject: Subject) -> Iterator[Subject]:
        """A subject, and those that it stands for: of a live engine, each length by itself."""
        setting = subject.setting
        if subject.problem or not setting.live:
            runs = subject.launch and setting.length and not subject.problem
            if runs and 0 in (self.lengths or ()):
                yield subject.at_length(0)
            yield subject
            return
        offered = draft_lengths(setting.length)
        if absent := sorted(set(self.lengths or ()) - set(offered)):
            listed = ", ".join(map(str, offered))
            raise UsageError(
                f"{subject.url or subject.name} has the lengths {listed}, and not {absent[0]}"
            )
        usual = {0, *catalog.bare_method(setting.method).lengths, setting.length} & set(offered)
        yield from map(subject.at_length, sorted(self.lengths or usual))
        if not self.lengths:
            yield subject

    def _to_launch(self, launches: Sequence[Launch]) -> Iterator[Launch]:
        if not launches:
            return
        if len(models := sorted({each.model for each in launches})) > 1:
            raise UsageError(f"the file launches {' and '.join(models)}; choose with --target")
        plain = next((each for each in launches if not each.setting.speculates), launches[0])
        plain = replace(plain, setting=Setting())
        for launch in [plain, *self._speculating(plain, launches)]:
            # One runs at a time, so all can have the very GPUs that the baseline had.
            gpus = plain.gpus if len(launch.gpus) == len(plain.gpus) else launch.gpus
            yield replace(launch, gpus=self.gpus or gpus, log=self.logs / "engine.log")

    def _speculating(self, plain: Launch, launches: Sequence[Launch]) -> Iterator[Launch]:
        written = [each for each in launches if each.setting.speculates]
        written += [
            replace(plain, setting=each)
            for each in self.candidates(plain.model, *plain.served_models)
        ]
        if written and not (self.methods or self.draft_model) and self.lengths is None:
            yield from written
            return
        own = [catalog.launched_method(each.setting.method) for each in written]
        asked = [catalog.launched_method(canonical_method(each)) for each in self.methods]
        recipe_for = partial(_recipe, plain.model, len(plain.gpus) or 1)
        if self.draft_model:
            if len(asked) > 1:
                raise UsageError("--draft-model is for one --method")
            method = recipe_for(next(iter(asked), None), self.draft_model).methods[0]
            first = replace(plain, setting=method.setting(method.lengths[0]))
            yield from self._at_each_length([first], method)
            return
        for name in dict.fromkeys(asked or own or [each.name for each in recipe_for().methods]):
            models = [each for each, its in zip(written, own, strict=True) if its == name]
            try:
                recipe = catalog.recipe(plain.model) if models else recipe_for(name)
            except UsageError:
                if len(asked) < 2:
                    raise
                recipe = catalog.recipe(plain.model)  # it fails alone, and the others are measured
            method = recipe.method(name) or catalog.bare_method(name)
            if not models and name != PLAIN:
                models = [replace(plain, setting=method.setting(method.lengths[0]))]
            yield from self._at_each_length(models, method)

    def _at_each_length(self, models: list[Launch], method: catalog.Method) -> Iterator[Launch]:
        written = {each.setting.length for each in models} - {0}
        for length in sorted(set(self.lengths or {*method.lengths, *written}) - {0}):
            for model in models:
                # A schedule by batch size has lengths of its own.
                scheduled = SCHEDULE_KEY in (model.setting.to_config() or {})
                setting = replace(model.setting, length=length, live=False)
                yield model if scheduled else replace(model, setting=setting)
        if not self.lengths:
            yield from (each for each in models if each.setting.live)


def _recipe(
    model: str,
    gpus: int | None,
    method: str | None = None,
    draft_model: str | None = None,
    note: bool = False,
) -> catalog.Target:
    notes: list[str] = []
    try:
        recipe = recipes.resolve(model, notes.append, method, draft_model, gpus)
    except recipes.RecipeError as error:
        raise UsageError(str(error)) from None
    for text in notes if note else ():
        say(f"note: {printable(text)}")
    return recipe
