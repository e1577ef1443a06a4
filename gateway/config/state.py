"""The policy file's `state` section."""

from gateway.config.fields import Location, Secret, Section


class StateConfig(Section):
    redis_url: Secret | None = None
    directory: Location | None = None
