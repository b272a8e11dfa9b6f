"""`podfit diff`: what changed between two sharding dumps."""

import dataclasses
from typing import Any

from podfit._src.analysis import sharding_diff
from podfit._src.analysis.sharding_diff import Change, Difference
from podfit._src.api.gate import Margin
from podfit._src.api.shardings import array_json
from podfit._src.artifact import sharding_dump
from podfit._src.report import SCHEMA_VERSION


@dataclasses.dataclass(frozen=True)
class OfShardings:
    difference: Difference
    tolerance: Margin | None

    @property
    def passes(self) -> bool:
        if self.tolerance is None:
            return self.difference.same
        return self.difference.growth_bytes <= self.tolerance.of(self.difference.before.state_bytes)

    def as_json(self) -> dict[str, Any]:
        def row(change: Change) -> dict[str, Any]:
            before, after = (array and array_json(array) for array in (change.before, change.after))
            return {"change": change.kind, "bytes": change.bytes, "before": before, "after": after}

        difference = self.difference
        return {
            "schema_version": SCHEMA_VERSION,
            "kind": "shardings",
            "passes": self.passes,
            "same": difference.same,
            "before_bytes": difference.before.state_bytes,
            "after_bytes": difference.after.state_bytes,
            "state": list(map(row, difference.state)),
            "activations": list(map(row, difference.activations)),
        }


def compare(before: str, after: str, tolerance: Margin | None) -> OfShardings:
    sides, have_activations = zip(*map(sharding_dump.read, (before, after)), strict=True)
    if not all(have_activations):
        sides = tuple(dataclasses.replace(side, activations=()) for side in sides)
    return OfShardings(sharding_diff.between(*sides), tolerance)
