"""The order of evidence: the client's header, the operator's rules, the structure, the text."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from policies.classifier.model import Model
from policies.classifier.prompts import read_prompt
from policies.classifier.rules import WorkloadRule, workloads_of
from policies.requests import CHAT, Label, Traits, canonical_name

HEADER = "x-draftgate-workload"
_HOT = 0.8  # just above the 0.6 to 0.7 that model cards commonly recommend
_QUOTED = 64  # characters of an unknown name that the error repeats


class UnknownWorkload(ValueError):
    """The request's header names a workload that nobody defined."""


class Classifier:
    """Labels requests. Without a model, whatever no header or rule names is chat."""

    def __init__(self, model: Model | None, rules: Sequence[WorkloadRule] = ()) -> None:
        self._model = model
        self._rules = tuple(rules)
        self.workloads = workloads_of(rules)

    def classify(
        self,
        request: Mapping[str, Any],
        *,
        headers: Mapping[str, str] = MappingProxyType({}),
        key: str | None = None,
    ) -> Label:
        """Label a decoded request body. Header names are in lower case; `key` is a key's name."""
        named = self._named_by(headers)
        if not isinstance(request, (dict, Mapping)):
            request = {}
        prompt = read_prompt(request)
        if named is None:
            for rule in self._rules:
                if rule.matches(prompt, request.get("model"), headers, key):
                    named = rule.name
                    break
        guess = self._model.label(prompt) if self._model else Label(CHAT)
        traits = guess.traits
        if _is_hot(request):
            traits |= Traits.HOT
        if request.get("prediction"):  # OpenAI's predicted outputs: the client expects a copy
            traits |= Traits.COPIES
        return Label(named or guess.workload, traits)

    def _named_by(self, headers: Mapping[str, str]) -> str | None:
        if not (value := headers.get(HEADER, "").strip()):
            return None
        if (name := canonical_name(value)) not in self.workloads:
            raise UnknownWorkload(
                f"{HEADER} names the unknown workload {value[:_QUOTED]!r}; "
                f"the workloads are {', '.join(self.workloads)}"
            )
        return name


def _is_hot(request: Mapping[str, Any]) -> bool:
    temperature = request.get("temperature")
    is_greedy = request.get("top_k") == 1
    return isinstance(temperature, (int, float)) and temperature >= _HOT and not is_greedy
