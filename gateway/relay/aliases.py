"""Other names for the served models, for clients that cannot be told the real ones."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Aliases:
    models: Mapping[str, str]  # by alias; one that ends in `*` stands for all that begin so
    served: Collection[str]

    def resolve(self, name: str) -> str:
        """A served name comes first, then an exact alias, and then the patterns in order."""
        if name in self.served:
            return name
        patterns = (
            model
            for alias, model in self.models.items()
            if alias.endswith("*") and name.startswith(alias[:-1])
        )
        return self.models.get(name) or next(patterns, name)
