"""The policy file's `slos` section."""

from math import inf
from typing import Annotated, Self

from pydantic import Field, model_validator

from gateway.config.fields import Many, Mistake, Name, Seconds, Section
from policies.admission.slos import SLO

MAX_SLOS = 64

Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class SloConfig(Section):
    name: Name
    ttft: Seconds | None = None
    tpot: Seconds | None = None
    percentile: Annotated[float, Field(lt=100)] = 95
    models: Many[str] = ()
    priorities: Many[Priority] = ()

    @model_validator(mode="after")
    def _promises_something(self) -> Self:
        if not self.ttft and not self.tpot:
            raise ValueError("an SLO needs `ttft` or `tpot`, in seconds, like `ttft: 2`")
        if self.percentile < 50:
            raise Mistake("give it in percent, from 50, like `percentile: 95`", "percentile")
        return self

    @property
    def slo(self) -> SLO:
        limits = self.ttft or inf, self.tpot or inf
        return SLO(self.name, *limits, self.percentile, self.models, self.priorities)

    def hides(self, later: "SloConfig") -> bool:
        """Whether it covers every request that a later one does."""
        pairs = (self.models, later.models), (self.priorities, later.priorities)
        return all(not own or (other and {*other} <= {*own}) for own, other in pairs)
