"""The kinds of value that the policy file's sections are made of."""

import re
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from policies.requests import canonical_name

T = TypeVar("T")

# The folder of the file being read. pydantic-settings passes no context to validators.
FOLDER: ContextVar[Path] = ContextVar("FOLDER")


class Mistake(ValueError):
    """A validator's complaint about a key below the one that it checks."""

    def __init__(self, message: str, *key: str | int) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


def _spell(value: Any) -> Any:
    return canonical_name(value) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | int) else value


def _check_name(name: str) -> str:
    # Names go into headers, URLs, metric labels and file names.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError(
            "this can't be a name; use up to 63 ASCII letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return name


def _check_secret(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return SecretStr(text)


def _beside_the_file(path: Path) -> Path:
    return (FOLDER.get(Path()) / path.expanduser()).absolute()


Spelled = BeforeValidator(_spell)  # `Least-Load` is `least_load`
Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]  # one value needs no brackets
Name = Annotated[str, AfterValidator(str.strip), AfterValidator(_check_name)]
Workload = Annotated[str, Spelled]
Secret = Annotated[SecretStr, AfterValidator(_check_secret)]
Location = Annotated[Path, AfterValidator(_beside_the_file)]
Seconds = Annotated[float, Field(gt=0)]
Port = Annotated[int, Field(ge=1, le=65535)]


def require_unique(names: list[str], *key: str) -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise Mistake(f"the name {name!r} is used twice; rename one", *key, index, "name")
