"""Reads a study of format 1. It had one more training, the *reference*, whose record described what all runs share."""

from dataclasses import dataclass, field, replace

from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import Pool, Record

FILE = "runs/reference"


@dataclass(frozen=True, kw_only=True)
class Reference(Record):
    """That record. Each of its `layers` is a dict with a "name" and the names of its "weights"."""

    layers: list = field(default_factory=list)
    state: Arrays = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    scoring: int = 1

    def pool(self) -> Pool:
        return Pool(
            signature=self.coins,
            columns=self.final,
            digest=self.pool_digest,
            classes=self.classes,
            drops_constants=self.scoring == 1,
        )

    def completed(self, run: Record) -> Record:
        """A run's record, with what today's records say of themselves."""
        in_layers = {name for layer in self.layers for name in layer.get("weights", ())}
        return replace(
            run,
            pool_digest=self.pool_digest,
            layers=[layer["name"] for layer in self.layers],
            parameters=self.parameters,
            outside_layers=sorted(set(self.state) - in_layers),
            notes=self.notes,
        )
