"""What is known of a program's arrays: those that follow from its constants, and those that all devices agree on."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from podfit._src import pallas_private

Coordinates = Mapping[str, int]

_MAX_ITEMS = 2**22
# These only say how a value is placed or named.
_UNCHANGED = ("pvary", "name", "copy", "device_put", "sharding_constraint", "reshard", "optimization_barrier")
# All devices along their axes get the same result.
_AGREEING = ("psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant")


class Constant:
    """Computed when a kernel needs it. It differs between devices along `axes`."""

    def __init__(self, compute: Callable[[Coordinates], Any], axes: Iterable[str] = ()) -> None:
        self._compute, self.axes = compute, frozenset(axes)
        self._values: dict[tuple[int, ...], Any] = {}

    @property
    def varies(self) -> bool:
        return bool(self.axes)

    def __bool__(self) -> Literal[True]:
        return True

    def at(self, coordinates: Coordinates) -> Any:
        """None if it cannot be computed here."""
        key = tuple(coordinates[axis] for axis in sorted(self.axes))
        if key not in self._values:
            try:
                self._values[key] = self._compute(coordinates)
            except Exception:  # then the value is unknown, which is never unsound
                self._values[key] = None
        return self._values[key]


@dataclasses.dataclass(frozen=True)
class Unknown:
    varies: bool = False  # it may differ between devices

    def __bool__(self) -> Literal[False]:
        return False


Known = Constant | Unknown


def literal(value: Any, aval: Any) -> Known:
    return Constant(lambda _: np.asarray(value, aval.dtype)) if _small(aval) else Unknown()


def computed(equation: Any, operands: Sequence[Known], mesh: Mapping[str, int]) -> Sequence[Known]:
    name, known = equation.primitive.name, [operand for operand in operands if operand]
    if name in _UNCHANGED and len(operands) == len(equation.outvars):
        return operands
    axes = _names(equation.params.get("axis_name", equation.params.get("axes") if name in _AGREEING else None))
    if name == "axis_index" and set(axes) <= set(mesh):
        return [Constant(lambda at: np.asarray(_index(axes, mesh, at), np.int32), axes)]
    if axes or len(known) < len(operands) or equation.effects or not all(_small(var.aval) for var in equation.outvars):
        agreed = name in _AGREEING and all(size == 1 or axis in axes for axis, size in mesh.items())
        return [Unknown(not agreed and (bool(axes) or any(each.varies for each in operands)))] * len(equation.outvars)

    def compute(at: Coordinates) -> Any:
        values = [operand.at(at) for operand in known]
        return None if any(value is None for value in values) else pallas_private.evaluate(equation, values)

    results = Constant(compute, frozenset().union(*(operand.axes for operand in known)))
    return [_part(results, number) for number in range(len(equation.outvars))]


def shard(whole: Known, spec: Any, mesh: Mapping[str, int]) -> Known:
    """What one device gets of an argument of `shard_map`."""
    splits = [[name for name in _names(entry) if mesh[name] > 1] for entry in spec]
    if not any(splits):
        return whole
    if not whole:
        return Unknown(varies=True)

    def compute(at: Coordinates) -> np.ndarray:
        value = whole.at(at)
        for axis, names in enumerate(splits):
            value = np.split(value, math.prod(mesh[name] for name in names), axis)[_index(names, mesh, at)]
        return value

    return Constant(compute, whole.axes.union(*splits))


def gathered(part: Known, spec: Any, mesh: Mapping[str, int]) -> Known:
    """A result of `shard_map`."""
    splits = [_names(entry) for entry in spec]
    if not part or not part.axes <= {name for names in splits for name in names}:
        return Unknown()

    def joined(at: Coordinates, axis: int = 0) -> np.ndarray:
        if axis == len(splits):
            return np.asarray(part.at(at), part.at(at).dtype)
        places = itertools.product(*(range(mesh[name]) for name in splits[axis]))
        return np.concatenate(
            [joined({**at, **dict(zip(splits[axis], it, strict=True))}, axis + 1) for it in places], axis
        )

    return Constant(joined)


def chosen(which: Known, cases: Sequence[Known]) -> Known:
    """A result of `cond`."""
    known = [case for case in cases if case]
    if not which or len(known) < len(cases):
        return Unknown(any(each.varies for each in (which, *cases)))
    return Constant(lambda at: known[int(which.at(at))].at(at), which.axes.union(*(case.axes for case in known)))


def any_row(rows: Known) -> Known:
    """What a `scan` takes in any one trip, if that is always the same."""
    if not rows:
        return rows
    return Constant(lambda at: rows.at(at)[0] if (rows.at(at) == rows.at(at)[0]).all() else None, rows.axes)


def stacked(row: Known, count: int) -> Known:
    """What a `scan` makes of a result that is the same in each trip."""
    if not row:
        return row
    return Constant(lambda at: np.broadcast_to(row.at(at), (count, *row.at(at).shape)), row.axes)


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
