"""The policy file's `engines` and `launch` sections."""

import json
import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from engines.launch import flags
from engines.launch.catalog import canonical_method
from engines.launch.command import Launch
from engines.wire.client import Tls
from gateway.config.fields import Location, Mistake, Name, Port, Seconds, Secret, Section
from policies.settings import PLAIN, Setting

MAX_LIVE_LENGTH = 32  # every length up to it gets graphs of its own
MAX_SELECTOR = 1024  # characters

_DNS_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_REQUIREMENT = r"(?a:!?[\w./-]+( ?(==?|!=) ?[\w.-]*| (not)?in ?\([\w., -]+\))?)"


def engine_url(text: str) -> str:
    """An engine's base address, however it was copied: with `/v1`, a slash, or no scheme."""
    text = text.strip()
    example = "write it like http://127.0.0.1:8001"
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port
    except ValueError:
        raise ValueError(f"this URL has a bad host or port; {example}") from None
    if "@" in parts.netloc:
        raise ValueError("a URL can't hold credentials; put the engine's key in `api_key`")
    plain = re.fullmatch(r"[!-~]+", text) and not parts.query and not parts.fragment
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0 or not plain:
        raise ValueError(f"this is not an engine's URL; {example}")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


def _words(value: Any) -> Any:
    return flags.split(value) if isinstance(value, str) else value or []


def _check_args(args: tuple[str, ...]) -> tuple[str, ...]:
    flags.check(args)
    return args


def _check_command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words:
        raise ValueError("give the program that starts an engine, or remove the key for `vllm`")
    if re.match(r"\w+=", words[0]):
        raise ValueError("start with the program; variables go in `launch.env`")
    return words


def _gpu_list(value: Any) -> Any:
    if isinstance(value, int):
        raise ValueError(f"list the GPUs by their index, like [{value}] or [0, 1]")
    return value.split(",") if isinstance(value, str) else value


def _env_value(value: Any) -> Any:
    return str(int(value)) if isinstance(value, bool) else value


def _check_env(env: dict[str, str]) -> dict[str, str]:
    if any("=" in name or "\0" in name + value or not name for name, value in env.items()):
        raise ValueError("write each variable as `NAME: value`")
    return env


def _namespace(text: str) -> str:
    if not re.fullmatch(_DNS_LABEL, text := text.strip()):
        raise ValueError("a namespace has up to 63 lower-case letters, digits and '-'")
    return text


def _selector(value: Any) -> str:
    """In kubectl's syntax, from that or from a Deployment's `matchLabels`."""
    if isinstance(value, dict):
        labels = value["matchLabels"] if list(value) == ["matchLabels"] else value
        pairs = labels.items() if isinstance(labels, dict) else ()
        value = ",".join(f"{k}={str(v).lower() if type(v) is bool else v}" for k, v in pairs)
    text = " ".join(value.split()) if isinstance(value, str) and len(value) <= MAX_SELECTOR else ""
    if not re.fullmatch(f"{_REQUIREMENT}( ?, ?{_REQUIREMENT})*", text):
        raise ValueError("select the pods by their labels, like app=vllm or {app: vllm}")
    return text


def _port(value: Any) -> int | str:
    text = str(value).strip()
    if re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536:
        return int(text)
    if not isinstance(value, str) or text.isdecimal() or not re.fullmatch(_DNS_LABEL, text):
        raise ValueError("give the number or the name of the port on which vLLM listens")
    return text


Args = Annotated[tuple[str, ...], BeforeValidator(_words), AfterValidator(_check_args)]
Command = Annotated[tuple[str, ...], BeforeValidator(_words), AfterValidator(_check_command)]
Env = Annotated[dict[str, Annotated[str, BeforeValidator(_env_value)]], AfterValidator(_check_env)]
Gpus = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_gpu_list)]
Method = Annotated[str, AfterValidator(canonical_method)]


class Speculative(Section):
    """vLLM's `--speculative-config`. Keys that draftgate doesn't know go to vLLM as they are."""

    model_config = ConfigDict(extra="allow")

    method: Method | None = None
    model: str | None = None
    num_speculative_tokens: PositiveInt | None = None

    @model_validator(mode="after")
    def _names_a_method(self) -> Self:
        if not (self.method or self.model or "subfolder" in self.model_fields_set):
            raise ValueError("add a `method`, like {method: ngram, num_speculative_tokens: 3}")
        return self

    @property
    def setting(self) -> Setting:
        if not self.method and self.model in ("ngram", "[ngram]"):  # vLLM's older spelling
            return Setting.from_config(self.model_dump() | {"method": "ngram", "model": None})
        return Setting() if self.method == PLAIN else Setting.from_config(self.model_dump())


class Arguments(Section):
    """Of `vllm serve`. A `--config` file is read with the policy, so a reload sees it change."""

    args: Args = ()
    env: Env = {}

    _config_file: str = ""

    @model_validator(mode="after")
    def _read_config_file(self) -> Self:
        try:
            self._config_file = flags.read_config_file(self.args, missing_ok=True)
        except ValueError as error:
            raise Mistake(str(error), "args") from None
        return self

    @property
    def config_file(self) -> str:
        return self._config_file


class LaunchConfig(Arguments):
    """What all launched engines have in common."""

    command: Command = ("vllm",)
    log_directory: Location | None = None
    startup_timeout: Seconds = 3600.0  # a first start downloads and compiles the model
    probation: Seconds = 30


class TlsConfig(Section):
    ca_bundle: Location | None = None
    certificate: Location | None = None
    key: Location | None = None

    @model_validator(mode="after")
    def _loads(self) -> Self:
        if self.key and not self.certificate:
            raise Mistake("a key needs its `certificate`", "key")
        for name, path in self:
            if path and not os.path.isfile(path):  # noqa: PTH113 (`Path` raises for a long name)
                raise Mistake("no such file; give the path of a PEM file, not its text", name)
        try:
            self.files.context()
        except OSError as error:
            raise ValueError(f"give PEM files, and a key with no password: {error}") from None
        return self

    @property
    def files(self) -> Tls:
        return Tls(**self.model_dump())


class KubernetesConfig(Section):
    namespace: Annotated[str, AfterValidator(_namespace)] | None = None
    selector: Annotated[str, BeforeValidator(_selector)]
    port: Annotated[int | str, BeforeValidator(_port)] = 8000

    @model_validator(mode="after")
    def _has_its_client(self) -> Self:
        if not find_spec("lightkube"):
            raise ValueError("this needs a Kubernetes client; install draftgate[kubernetes]")
        return self


class EngineConfig(Arguments):
    name: Name
    url: Annotated[str, AfterValidator(engine_url)] | None = None
    discover: bool = False
    kubernetes: KubernetesConfig | None = None
    model: Annotated[str, AfterValidator(str.strip)] | None = None
    speculative: Speculative | None = None
    live_length: bool = False
    api_key: Secret | None = None
    tls: TlsConfig | None = None
    max_in_flight: PositiveInt | None = None
    max_num_seqs: PositiveInt | None = None
    gpus: Gpus = ()
    port: Port | None = None

    @field_validator("speculative", mode="before")
    @classmethod
    def _as_on_a_command_line(cls, value: Any) -> Any:
        if isinstance(value, str):
            return json.loads(value) if value.lstrip().startswith("{") else {"method": value}
        return value or None

    @model_validator(mode="after")
    def _attached_or_launched(self) -> Self:
        if self.launched and not self.model:
            raise ValueError(
                "give a `url` to use a running engine, or a `model` to launch one, or "
                "`kubernetes` to find pods"
            )
        for key in ("url", "gpus", "live_length") if self.kubernetes else ():
            if getattr(self, key):
                raise Mistake("with `kubernetes`, this is read from each pod; remove it", key)
        for key in () if self.launched else ("port", "args", "env"):
            if getattr(self, key):
                other = "the `url`" if self.url else "`kubernetes`"
                raise Mistake(f"this is only for launched engines; remove it, or {other}", key)
        if self.tls and not str(self.url).startswith("https:"):
            raise Mistake("this is only for a `url` that starts with https://", "tls")
        if self.discover and not self.url:
            raise Mistake("discovery needs a `url` whose host name lists the engines", "discover")
        return self

    def completed(self, common: LaunchConfig) -> Self:
        """With the `speculative` that vLLM's own flags give it. Raises Mistake."""
        engine = self
        args, file = common.args + self.args, self.config_file or common.config_file
        if not self.url and flags.parse(args, file).keys() & flags.SPECULATION:
            engine = self.model_copy(update={"speculative": self._speculation(args, file)})
        setting = engine.setting
        if self.live_length and setting and not 0 < setting.length <= MAX_LIVE_LENGTH:
            message = (
                "this needs `speculative`, with the longest draft length, up to "
                f"{MAX_LIVE_LENGTH}, as its `num_speculative_tokens`"
            )
            raise Mistake(message, "live_length")
        return engine

    def _speculation(self, args: tuple[str, ...], file: str) -> Speculative | None:
        """As on a command line that starts with the `speculative` key."""
        if self.speculative:
            if "--speculative-config" in flags.parse(args):
                raise Mistake("`args` has a --speculative-config too; keep one", "speculative")
            own = self.speculative.model_dump(exclude_none=True)
            args = ("--speculative-config", json.dumps(own), *args)
        try:
            config = flags.speculation(flags.parse(args, file))
            return Speculative.model_validate(config) if config else None
        except ValidationError as error:
            first = error.errors()[0]
            about = "".join(f"`{key}`: " for key in first["loc"])
            cause = first.get("ctx", {}).get("error", first["msg"])
            raise Mistake(f"in its speculation flags, {about}{cause}", "args") from None
        except ValueError as error:
            raise Mistake(str(error), "args") from None

    @property
    def launched(self) -> bool:
        return not self.url and not self.kubernetes

    @property
    def finds_pods(self) -> bool:
        return self.discover or self.kubernetes is not None

    @property
    def setting(self) -> Setting | None:
        """None where the file doesn't say how an attached engine speculates."""
        if self.speculative:
            return replace(self.speculative.setting, live=self.live_length)
        return Setting() if self.launched or "speculative" in self.model_fields_set else None

    def to_launch(self, common: LaunchConfig, logs: Path, api_key: str | None = None) -> Launch:
        assert self.model is not None and self.setting is not None
        batch = ("--max-num-seqs", str(self.max_num_seqs)) if self.max_num_seqs else ()
        file = self.config_file or common.config_file
        keys_in_file = flags.parse((), file).get("--api-key")  # vLLM prefers them to its variable
        # `setting` stands for the speculation flags, so that the tuner and the sweep can change it.
        return Launch(
            name=self.name,
            model=self.model,
            log=logs / f"{self.name}.log",
            setting=self.setting,
            command=common.command,
            args=(*flags.without(common.args + self.args, flags.SPECULATION), *batch),
            env=common.env | self.env,
            gpus=self.gpus,
            port=self.port,
            api_key=keys_in_file[0] if keys_in_file else api_key,
            startup_timeout=common.startup_timeout,
            config_file=flags.file_without(file, flags.SPECULATION),
        )
