"""The integer arrays of a program that follow from its constants, such as a mask's block indices."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from podfit._src import pallas_private

Coordinates = Mapping[str, int]

_MAX_ITEMS = 2**22
# These only say how a value is placed or named.
_UNCHANGED = ("pvary", "name", "copy", "device_put", "sharding_constraint", "reshard", "optimization_barrier")


class Constant:
    """Computed when a kernel needs it. It differs between devices along `axes`."""

    def __init__(self, compute: Callable[[Coordinates], Any], axes: Iterable[str] = ()) -> None:
        self._compute, self.axes = compute, frozenset(axes)
        self._values: dict[tuple[int, ...], Any] = {}

    def at(self, coordinates: Coordinates) -> Any:
        """None if it cannot be computed here."""
        key = tuple(coordinates[axis] for axis in sorted(self.axes))
        if key not in self._values:
            try:
                self._values[key] = self._compute(coordinates)
            except Exception:  # then the value is unknown, which is never unsound
                self._values[key] = None
        return self._values[key]


def literal(value: Any, aval: Any) -> Constant | None:
    return Constant(lambda _: np.asarray(value, aval.dtype)) if _small(aval) else None


def computed(equation: Any, operands: Sequence[Constant | None], mesh: Mapping[str, int]) -> Sequence[Constant | None]:
    name, known = equation.primitive.name, [operand for operand in operands if operand]
    if name in _UNCHANGED and len(operands) == len(equation.outvars):
        return operands
    if name == "axis_index" and set(axes := _names(equation.params["axis_name"])) <= set(mesh):
        return [Constant(lambda at: np.asarray(_index(axes, mesh, at), np.int32), axes)]
    if len(known) < len(operands) or equation.effects or not all(_small(var.aval) for var in equation.outvars):
        return [None] * len(equation.outvars)

    def compute(at: Coordinates) -> Any:
        values = [operand.at(at) for operand in known]
        return None if any(value is None for value in values) else pallas_private.evaluate(equation, values)

    results = Constant(compute, frozenset().union(*(operand.axes for operand in known)))
    return [_part(results, number) for number in range(len(equation.outvars))]


def shard(whole: Constant | None, spec: Any, mesh: Mapping[str, int]) -> Constant | None:
    """What one device gets of an argument of `shard_map`."""
    splits = [_names(entry) for entry in spec]
    if whole is None or not any(splits):
        return whole

    def compute(at: Coordinates) -> np.ndarray:
        value = whole.at(at)
        for axis, names in enumerate(splits):
            value = np.split(value, math.prod(mesh[name] for name in names), axis)[_index(names, mesh, at)]
        return value

    return Constant(compute, whole.axes.union(*splits))


def _part(results: Constant, number: int) -> Constant:
    return Constant(lambda at: np.asarray(results.at(at)[number]), results.axes)


def _small(aval: Any) -> bool:
    return (
        isinstance(getattr(aval, "dtype", None), np.dtype)
        and math.prod(aval.shape) <= _MAX_ITEMS
        and not pallas_private.is_reference(aval)
    )


def _names(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _index(names: Sequence[str], mesh: Mapping[str, int], at: Coordinates) -> int:
    return int(np.ravel_multi_index([at[name] for name in names], [mesh[name] for name in names])) if names else 0
