"""Finds every call of a Pallas kernel in a traced program, with what is known of its arguments."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from podfit._src import pallas_private
from podfit._src.errors import PodfitError
from podfit._src.kernels import constants, kernel
from podfit._src.kernels.constants import Constant
from podfit._src.kernels.kernel import Kernel

Known = Constant | None


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    kernel: Kernel
    arguments: Sequence[Known]
    mesh: Mapping[str, int]  # of the `shard_map` around it
    on_some_devices: bool  # under a condition that differs between devices


@dataclasses.dataclass(frozen=True)
class Loop:
    trips: int | None
    body: list["Call | Loop"]


def flattened(program: list[Call | Loop], most_trips: int = 1) -> Iterator[Call]:
    """The calls in the order in which they run."""
    for item in program:
        if isinstance(item, Call):
            yield item
        else:
            yield from [*flattened(item.body, most_trips)] * max(min(item.trips or most_trips, most_trips), 1)


class Finder:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """`given` holds values for the program's arguments and the kernels' operands, by name."""
        self._given = given
        self.names: set[str] = set()  # that a value could be given for
        self._kernels: dict[int | str, Kernel] = {}  # by equation, and by text
        self._read: set[int] = set()  # the variables that something reads

    def find(self, jaxpr: Any) -> list[Call | Loop]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        names = inner.debug_info.safe_arg_names(len(inner.invars))
        found: list[Call | Loop] = []
        arguments = [self._value(name, var.aval) for name, var in zip(names, inner.invars, strict=True)]
        self._walk(jaxpr, arguments, {}, False, found)
        return found

    def _value(self, name: str, aval: Any) -> Known:
        if getattr(getattr(aval, "dtype", None), "kind", "") not in tuple("biu"):
            return None
        self.names.add(name)
        if name not in self._given:
            return None
        try:
            values = np.array(self._given[name], aval.dtype)
            values = values.reshape(aval.shape) if values.ndim == 1 and values.size > 1 else values
            values = np.broadcast_to(values, aval.shape)
        except (ValueError, OverflowError):
            raise PodfitError(
                f"--scalars {name}: it is {aval.dtype}{list(aval.shape)}. Give one whole number, or one for each item."
            ) from None
        return Constant(lambda _: values)

    def _walk(
        self, jaxpr: Any, arguments: Sequence[Known], mesh: Mapping[str, int], uneven: bool, found: list[Call | Loop]
    ) -> list[Known]:
        jaxpr, inputs, held = pallas_private.opened(jaxpr, len(arguments))
        known: dict[Any, Known] = {
            var: constants.literal(value, var.aval) for var, value in zip(inputs, held, strict=False)
        }
        known.update(zip(reversed(inputs), reversed(arguments), strict=False))

        def value(atom: Any) -> Known:
            return constants.literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else known.get(atom)

        self._read.update(map(id, jaxpr.outvars), (id(atom) for each in jaxpr.eqns for atom in each.invars))
        for equation in jaxpr.eqns:
            results = self._equation(equation, [value(atom) for atom in equation.invars], mesh, uneven, found)
            known.update(zip(equation.outvars, results, strict=False))
        return [value(atom) for atom in jaxpr.outvars]

    def _equation(
        self, equation: Any, operands: list[Known], mesh: Mapping[str, int], uneven: bool, found: list[Call | Loop]
    ) -> Sequence[Known]:
        name, parameters = equation.primitive.name, equation.params
        if name in kernel.PRIMITIVES:
            found.append(self._call(equation, operands, mesh, uneven))
            return []
        if name in kernel.INLINED:
            return self._walk(parameters[kernel.INLINED[name]], operands, mesh, uneven, found)
        if name == "shard_map":
            mesh = dict(parameters["mesh"].shape)
            shards = [constants.shard(*pair, mesh) for pair in zip(operands, parameters["in_specs"], strict=True)]
            results = self._walk(parameters["jaxpr"], shards, mesh, uneven, found)
            return [_gathered(*pair, mesh) for pair in zip(results, parameters["out_specs"], strict=True)]
        if name == "cond":
            uneven = uneven or bool(operands[0] and operands[0].axes)
            for branch in parameters["branches"]:
                self._walk(branch, operands[1:], mesh, uneven, found)
        elif name in ("scan", "while"):
            loop = Loop(parameters.get("length"), [])
            found.append(loop)
            for jaxpr, fixed in _loop_bodies(equation, operands):
                changing = len(getattr(jaxpr, "jaxpr", jaxpr).invars) - len(fixed)
                by_device = name == "while" and any(each and each.axes for each in _tested(equation, operands))
                self._walk(jaxpr, [*fixed, *[None] * changing], mesh, uneven or by_device, loop.body)
        else:
            for jaxpr in core.jaxprs_in_params(parameters):
                self._walk(jaxpr, [None] * len(jaxpr.invars), mesh, uneven, found)
        return constants.computed(equation, operands, mesh)

    def _call(self, equation: Any, arguments: list[Known], mesh: Mapping[str, int], uneven: bool) -> Call:
        if id(equation) not in self._kernels:
            new = kernel.of(equation, self._read)
            self._kernels[id(equation)] = self._kernels.setdefault(new.text, new)
        found = self._kernels[id(equation)]
        names = dict(enumerate(f"grid{axis}" for axis, size in enumerate(found.grid) if size is None))
        names |= {operand.argument: operand.name for operand in found.operands if operand.argument is not None}
        for number, name in names.items():
            arguments[number] = arguments[number] or self._value(name, equation.invars[number].aval)
        return Call(found, arguments, mesh, uneven)


def _loop_bodies(equation: Any, operands: list[Known]) -> list[tuple[Any, list[Known]]]:
    """Each with the arguments that stay the same."""
    parameters = equation.params
    if equation.primitive.name == "scan":
        return [(parameters["jaxpr"], operands[: pallas_private.scan_counts(parameters)[0]])]
    first, second = parameters["cond_nconsts"], parameters["body_nconsts"]
    return [(parameters["cond_jaxpr"], operands[:first]), (parameters["body_jaxpr"], operands[first : first + second])]


def _tested(equation: Any, operands: list[Known]) -> list[Known]:
    """The arguments of a `while` that its test reads."""
    first, second = equation.params["cond_nconsts"], equation.params["body_nconsts"]
    test = equation.params["cond_jaxpr"].jaxpr
    read = {id(atom) for each in test.eqns for atom in each.invars}
    return [
        value
        for var, value in zip(test.invars, operands[:first] + operands[first + second :], strict=True)
        if id(var) in read
    ]


def _gathered(result: Known, spec: Any, mesh: Mapping[str, int]) -> Known:
    """A result of `shard_map`, if all devices have the same one."""
    if result is None or result.axes:
        return None
    copies = [np.prod([mesh[name] for name in np.atleast_1d(entry or ())], dtype=int) for entry in spec]
    return Constant(lambda at: np.tile(result.at(at), [*copies, *[1] * (result.at(at).ndim - len(copies))]))
