"""Array shapes as XLA prints them, such as `f32[1048576,4]{1,0:T(8,128)}`."""

import dataclasses
import functools
import math
import re

_ARRAY = re.compile(r"([a-z]\w*)\[([\d,<=]*)\](?:\{([\d,]*)(?::([^}]*))?\})?")


@dataclasses.dataclass(frozen=True)
class Shape:
    dtype: str
    dims: tuple[int, ...]
    minor_to_major: tuple[int, ...] = ()
    tile: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"

    @property
    def unpadded_bytes(self) -> int:
        width = re.match(r"[a-z]+(\d+)", self.dtype)
        return math.ceil(math.prod(self.dims) * (int(width[1]) if width else 8) / 8)

    def worst_padding(self) -> tuple[int, int] | None:
        """The dimension that tiling stretches most, and the length that it is stretched to."""
        padded = [
            (dim, -(-self.dims[dim] // side) * side)
            for dim, side in zip(self.minor_to_major, reversed(self.tile), strict=False)
            if self.dims[dim] % side
        ]
        return max(padded, key=lambda pair: pair[1] / self.dims[pair[0]], default=None)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Shape | None:
    """None for a tuple, whose own buffer holds only pointers."""
    if not (match := _ARRAY.match(text)):
        return None
    tile = re.search(r"T\(([\d,]+)\)", match[4] or "")
    return Shape(match[1], _numbers(match[2]), _numbers(match[3] or ""), _numbers(tile[1] if tile else ""))


def arrays_in(text: str) -> list[Shape]:
    """Each array of a shape that may be a tuple."""
    return [shape for match in _ARRAY.finditer(text) if (shape := parse(match[0]))]


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
