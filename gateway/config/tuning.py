"""The policy file's `tuning` section."""

from typing import Annotated, Literal

from gateway.config.fields import Section, Spelled


class TuningConfig(Section):
    mode: Annotated[Literal["off", "advise", "auto"], Spelled] = "advise"
