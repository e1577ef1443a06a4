"""The kinds of trouble that are reported in words, without a traceback."""

from collections.abc import Callable

import msgspec

from engines.files import UsageError as UsageError

# Shows operators a warning under a topic, until it is called with that topic and None.
Warn = Callable[[str, str | None], None]


class ApiError(Exception):
    """A request that the gateway answers itself with an error."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after  # seconds

    def __reduce__(self) -> tuple[object, ...]:
        return ApiError, (self.status, self.code, str(self)), vars(self)

    @property
    def kind(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _KINDS.get(self.status, "invalid_request_error")

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"content-type", b"application/json")]
        if self.retry_after:
            headers.append((b"retry-after", b"%d" % self.retry_after))
        if self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return headers

    def body(self, path: str = "") -> bytes:
        """In Anthropic's shape on its routes, and in OpenAI's on all others."""
        # The message may quote a client's text, lone surrogates and all.
        message = str(self).encode(errors="backslashreplace").decode()
        error = {"message": message, "type": self.kind, "param": self.param, "code": self.code}
        if path.startswith("/v1/messages"):
            usual = "api_error" if self.status >= 500 else self.kind
            error["type"] = _ANTHROPIC_KINDS.get(self.status, usual)
            return msgspec.json.encode({"type": "error", "error": error})
        return msgspec.json.encode({"error": error})


_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
