"""The policy file's `state` section."""

from urllib.parse import urlsplit

from pydantic import SecretStr, field_validator

from gateway.config.fields import Location, Name, Section


class StateConfig(Section):
    redis_url: SecretStr | None = None
    namespace: Name = "default"
    directory: Location | None = None

    @field_validator("redis_url")
    @classmethod
    def _usable(cls, secret: SecretStr | None) -> SecretStr | None:
        url = secret.get_secret_value().strip() if secret else ""
        if not url:
            return None  # so that an empty variable switches Redis off
        if not _is_redis_url(url):
            # Neither the URL nor a parser's complaint is quoted: both can hold the password.
            raise ValueError(
                "expected a URL like redis://:PASSWORD@HOST:6379/0, rediss://... for TLS, or "
                "unix:///PATH, with only options that redis-py knows; percent-encode any "
                "'/', '?', '#' or '@' in the password"
            )
        return SecretStr(url)


def _is_redis_url(url: str) -> bool:
    from redis.asyncio import ConnectionPool  # slow to import, and most gateways never need it

    try:
        parts = urlsplit(url)
        ConnectionPool.from_url(url).make_connection()  # type: ignore[no-untyped-call]
    except Exception:  # each option fails in a way of its own
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    database = parts.path.strip("/") or "0"
    stray = "@" in parts.query or parts.fragment
    return bool(parts.hostname) and database.isdecimal() and not stray
