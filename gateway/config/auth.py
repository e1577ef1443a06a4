"""The policy file's `auth` section."""

from typing import Self

from pydantic import PositiveInt, model_validator

from gateway.config.fields import Many, Mistake, Name, Secret, Section, require_unique


class KeyConfig(Section):
    name: Name
    key: Secret
    models: Many[str] = ()
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None
    capture: bool = True


class AuthConfig(Section):
    api_keys: Many[KeyConfig] = ()
    admin_key: Secret | None = None
    engine_key: Secret | None = None

    @model_validator(mode="after")
    def _keys_differ(self) -> Self:
        require_unique([key.name for key in self.api_keys], "api_keys")
        taken = [self.admin_key]
        for index, key in enumerate(self.api_keys):
            if key.key in taken:
                message = "another key, or the admin key, has this secret; give each its own"
                raise Mistake(message, "api_keys", index, "key")
            taken.append(key.key)
        return self
