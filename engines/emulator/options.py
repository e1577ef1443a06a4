"""What an emulated engine is started with."""

from dataclasses import dataclass, field, replace

from engines.published import Measurement
from engines.simulator.assumptions import DEFAULT
from engines.simulator.profiles import Profile
from policies.settings import Setting

VLLM_VERSION = "0.32.0"  # the release whose replies are imitated


@dataclass(frozen=True, slots=True)
class Options:
    model: str = "Qwen/Qwen3-8B"
    setting: Setting = field(default_factory=Setting)
    time_scale: float = 1.0  # real seconds for each simulated one
    target: str | None = None  # whose published figures to use; `model` by default
    sweep: tuple[Measurement, ...] = ()  # in place of those
    served_names: tuple[str, ...] = ()
    batch_limit: int = DEFAULT.batch_limit
    context: int = 32_768  # tokens
    timings: bool = True  # --enable-per-request-metrics
    acceptance: bool = True  # --per-request-spec-decode-metrics
    cached_tokens: bool = False  # --enable-prompt-tokens-details
    plugin: bool = False  # --scheduler-cls names it; a live setting needs no more
    api_key: str | None = field(default=None, repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_names or (self.model,)

    def profile(self) -> Profile:
        """Raises ValueError for a target or a setting that can't be simulated."""
        assumptions = replace(DEFAULT, batch_limit=self.batch_limit, sweep=self.sweep)
        return Profile(self.target or self.model, self.setting, assumptions)
