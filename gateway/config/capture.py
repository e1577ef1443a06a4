"""The policy file's `capture` section."""

from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from gateway.config.fields import Location, Many, Mistake, Section, Workload


class CaptureConfig(Section):
    directory: Location | None = None  # None: off
    sample: Annotated[float, Field(ge=0, le=1)] = 0.05
    workloads: Many[Workload] = ()  # empty: all
    max_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(10**10)
    retention_days: Annotated[float, Field(gt=0)] = 7
    min_free_space: Annotated[ByteSize, Field(ge=0)] = ByteSize(10**8)

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.model_fields_set and "directory" not in self.model_fields_set and self.sample:
            raise Mistake("missing; name a folder for the captured traffic", "directory")
        return self
