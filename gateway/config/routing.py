"""The policy file's `routing` and `classifier` sections."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from gateway.config.classifiers import load_classifier
from gateway.config.fields import Location, Many, Mistake, Section, Spelled, Workload
from policies.classifier import Classifier, WorkloadRule, workloads_of
from policies.requests import MAX_DRAFT_LENGTH
from policies.routing.balancing import Rule
from policies.routing.router import DEFAULT_EXPLORATION

Policy = Annotated[Literal["adaptive", "least_load", "round_robin", "static"], Spelled]
_ModelName = Annotated[str, Field(min_length=1, max_length=256)]

MAX_ALIASES = 256


class RuleConfig(Section):
    workloads: Many[Workload] = ()
    models: Many[str] = ()
    keys: Many[str] = ()
    pin: Many[str] = ()
    bar: Many[str] = ()
    max_length: Annotated[int, Field(ge=0, le=MAX_DRAFT_LENGTH)] | None = None

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.pin and not self.bar and self.max_length is None:
            raise ValueError("a rule needs `pin` or `bar`, with engines' names, or `max_length`")
        return self

    @property
    def rule(self) -> Rule:
        return Rule(**self.model_dump())


class RoutingConfig(Section):
    policy: Policy = "adaptive"
    objective: Annotated[Literal["throughput", "latency"], Spelled] = "throughput"
    exploration: Annotated[float, Field(ge=0, le=0.5)] = DEFAULT_EXPLORATION
    rules: Many[RuleConfig] = ()
    weights: dict[Workload, dict[str, NonNegativeFloat]] = {}
    aliases: Annotated[dict[_ModelName, _ModelName], Field(max_length=MAX_ALIASES)] = {}

    @model_validator(mode="after")
    def _aliases_lead_to_models(self) -> Self:
        for alias, model in self.aliases.items():
            if "*" in alias[:-1]:
                raise Mistake("`*` may stand only at the end, like `claude-*`", "aliases", alias)
            if model != alias and model in self.aliases:
                raise Mistake("it leads to another alias; name a served model", "aliases", alias)
        return self

    @model_validator(mode="after")
    def _static_has_weights(self) -> Self:
        if self.policy == "static" and not self.weights:
            message = "the static policy needs weights, like {code: {a: 3, b: 1}}"
            raise Mistake(message, "weights")
        for workload, weights in self.weights.items():
            if not any(weights.values()):
                raise Mistake("give at least one engine a weight above 0", "weights", workload)
        return self


class WorkloadConfig(Section):
    name: Workload
    headers: dict[str, str] = {}
    keys: Many[str] = ()
    models: Many[str] = ()
    pattern: str | None = None

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        _ = self.rule
        return self

    @property
    def rule(self) -> WorkloadRule:
        return WorkloadRule(**self.model_dump())


class ClassifierConfig(Section):
    enabled: bool = True
    model: Location | None = None
    workloads: Many[WorkloadConfig] = ()

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        try:
            workloads_of(self.rules)
        except ValueError as error:
            raise Mistake(str(error), "workloads") from None
        return self

    def load(self, model: Path | None = None) -> Classifier:
        """`model` takes the place of the section's own."""
        return load_classifier(model or self.model, self.rules, enabled=self.enabled or bool(model))

    @property
    def names(self) -> tuple[str, ...]:
        return workloads_of(self.rules)

    @property
    def rules(self) -> tuple[WorkloadRule, ...]:
        return tuple(each.rule for each in self.workloads)
