"""The policy file's `tuning` section."""

from dataclasses import fields
from datetime import datetime
from math import inf, log
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from gateway.config.engines import Gpus, Speculative
from gateway.config.fields import Many, Mistake, Seconds, Section, Spelled
from gateway.config.windows import MAX_WINDOWS, Window
from policies.admission.slos import PercentileSLO
from policies.planning.forecasts import SLO
from policies.planning.lengths import usual_lengths
from policies.planning.tuner import Limits
from policies.settings import Setting

MAX_CANDIDATES = 16
MAX_LENGTH = 32

_DEFAULTS = Limits()


class Candidate(Speculative):
    """A speculative config, with the lengths at which it may run."""

    lengths: Annotated[
        Many[Annotated[int, Field(ge=1, le=MAX_LENGTH)]], Field(max_length=MAX_LENGTH)
    ] = ()
    target: str | None = None  # the model that it drafts for, where the gateway serves several

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_a_method(cls, value: Any) -> Any:
        return {"method": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _lengths_are_given_once(self) -> Self:
        if "length" in (self.model_extra or {}):
            raise Mistake("the key is `lengths`, like `lengths: [3, 7]`", "length")
        if self.lengths and self.num_speculative_tokens:
            raise Mistake("give `lengths` or `num_speculative_tokens`, not both", "lengths")
        if (self.num_speculative_tokens or 0) > MAX_LENGTH:
            raise Mistake(f"a candidate drafts at most {MAX_LENGTH}", "num_speculative_tokens")
        return self

    @property
    def settings(self) -> list[Setting]:
        config = self.model_dump(exclude={"lengths", "target"})
        setting = Setting.from_config(config)
        if not setting.speculates:
            return [Setting()]
        lengths = self.lengths or ((setting.length,) if setting.length else usual_lengths(setting))
        return [Setting.from_config(config | {"num_speculative_tokens": n}) for n in lengths]


class TuningConfig(Section):
    mode: Annotated[Literal["off", "advise", "approve", "auto"], Spelled] = "advise"
    candidates: Annotated[Many[Candidate], Field(max_length=MAX_CANDIDATES)] = ()
    max_time_to_first_token: Seconds | None = None
    max_time_per_token: Seconds | None = None
    min_gain: Annotated[float, Field(gt=0, lt=1)] = _DEFAULTS.min_gain
    cooldown: Seconds = _DEFAULTS.cooldown
    payback_time: Seconds = _DEFAULTS.payback_time
    trial_requests: PositiveInt = _DEFAULTS.trial_requests
    trial_timeout: Seconds = _DEFAULTS.trial_timeout
    trial_uptime: Seconds = _DEFAULTS.trial_uptime
    windows: Annotated[Many[Window], Field(max_length=MAX_WINDOWS)] = ()
    spare_gpus: Gpus = ()
    extra_gpu: bool = False

    @property
    def acts(self) -> bool:
        """Whether the tuner changes engines."""
        return self.mode in ("approve", "auto")

    def spare_for(self, gpus: tuple[int, ...]) -> tuple[int, ...]:
        """Those that the canary of an engine on these GPUs takes. Empty if there are too few."""
        spare = tuple(dict.fromkeys(self.spare_gpus))[: len(gpus)]
        return spare if len(spare) == len(gpus) else ()

    def next_window(self, now: datetime) -> datetime | None:
        """When restarts are next allowed. None if they are now."""
        opens = min((window.next_opening(now) for window in self.windows), default=now)
        return opens if opens > now else None

    @property
    def slo(self) -> SLO:
        return SLO(self.max_time_to_first_token or inf, self.max_time_per_token or inf)

    def mean_slo(self, promised: PercentileSLO | None, spread: float = 1.0) -> SLO:
        """The planner predicts means. `spread` is TPOT at the percentile over its mean."""
        own = self.slo
        if promised is None:
            return own
        # Waits are taken to be exponential. Where only some priorities have an SLO, the queue's
        # order keeps their TTFT, and the mean says nothing about it.
        tail = inf if promised.priorities else promised.ttft / -log(1 - promised.percentile / 100)
        return SLO(min(own.ttft, tail), min(own.tpot, promised.tpot / spread))

    @property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})
