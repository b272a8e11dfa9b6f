"""How much memory a step may take on one device."""

from collections.abc import Mapping
from typing import NamedTuple

from podfit._src.errors import PodfitError
from podfit._src.sizes import format_bytes
from podfit._src.targets.target import Target

FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_JAX_DEFAULT_FRACTION = 0.75


class Limit(NamedTuple):
    bytes: int | None
    origin: str | None


def device_limit(
    target: Target, environment: Mapping[str, str], chosen_bytes: int | None, libtpu_bytes: int | None = None
) -> Limit:
    if target.attached_limit_bytes:
        capacity, limit = None, Limit(target.attached_limit_bytes, "what JAX's allocator reports")
    elif target.card:
        capacity = target.card.memory_bytes
        fraction, why = _fraction(environment)
        limit = Limit(int(capacity * fraction), f"{fraction * 100:g}% of the card's {format_bytes(capacity)}, {why}")
    elif target.tpu:
        capacity = libtpu_bytes or int(target.tpu.generation.limit_gib * 2**30)
        limit = Limit(capacity, "what libtpu reports" if libtpu_bytes else "the nominal figure")
    else:
        capacity, limit = None, Limit(None, None)
    if chosen_bytes is None:
        return limit
    if capacity and chosen_bytes > capacity:
        raise PodfitError(
            f"memory_limit={format_bytes(chosen_bytes)} is more than the {format_bytes(capacity)} "
            f"that one device of {target.name} has. Lower it, or choose a larger device."
        )
    return Limit(chosen_bytes, "memory_limit")


def _fraction(environment: Mapping[str, str]) -> tuple[float, str]:
    given = [name for name in FRACTION_VARIABLES if environment.get(name)]
    if not given:
        return _JAX_DEFAULT_FRACTION, "JAX's default"
    if len(given) > 1:
        raise PodfitError(f"{' and '.join(given)} are both set, which JAX refuses. Unset one.")
    text = environment[given[0]]
    try:
        if 0 < float(text) <= 1:
            return float(text), f"by {given[0]}"
    except ValueError:
        pass
    raise PodfitError(f"{given[0]}={text}: it must be a number above 0 and at most 1, such as 0.9.")
