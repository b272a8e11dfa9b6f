"""The table of `podfit shardings`, and the difference between two dumps."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from podfit._src.analysis.sharding_diff import Change, Difference
from podfit._src.arrays import Array, Inventory
from podfit._src.render.terminal import plain, section
from podfit._src.sizes import format_bytes, format_growth

_SHOWN_RENAMES = 10


def mesh_text(mesh: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.items() if size > 1) or "one device"


def short_name(path: str) -> str:
    """`.params/['layers']/['wo']` as `params/layers/wo`."""
    return re.sub(r"(?<![^/])(?:\.(\w+)|\['([^'/]*)'\]|\[(\d+)\])(?![^/])", lambda m: m[1] or m[2] or m[3] or "", path)


def shape_text(array: Array, shape: Iterable[int] | None = None) -> str:
    dtype = re.sub(r"^(b?f)loat", r"\1", array.dtype or "").replace("uint", "u").replace("int", "s")
    return f"{dtype}[{','.join(map(str, array.shape if shape is None else shape))}]"


def inventory(found: Inventory) -> RenderableType:
    offloaded = sum(array.device_bytes for array in found.state if array.on_host)
    total = f"{format_bytes(found.state_bytes)} a device" + f", and {format_bytes(offloaded)} on its host" * bool(
        offloaded
    )
    logical = any(array.logical for array in found.state)
    parts: list[RenderableType] = [plain(f"Mesh: {mesh_text(found.mesh)}", "bold")]
    parts += section(f"{'State' if logical else 'Arguments'}: {total}", _state_table(found.state))
    parts += section("Activations", _table(found.activations)) if found.activations else []
    return Group(*parts)


def _state_table(arrays: tuple[Array, ...]) -> RenderableType:
    """An optimizer's moments would repeat their weights' rows."""
    weights = {array.path.removeprefix(".params"): array for array in arrays if array.path.startswith(".params/")}

    def repeats(array: Array) -> bool:
        weight = weights.get(re.sub(r"^\.opt_state/.*/\.[mn]u(?=/)", "", array.path))
        return weight is not None and dataclasses.replace(weight, path=array.path) == array

    table, moments = _table([array for array in arrays if not repeats(array)]), list(filter(repeats, arrays))
    size = format_bytes(sum(array.device_bytes for array in moments))
    return Group(table, *[Text(f"and {len(moments)} optimizer moments, each like its weight: {size}")] * bool(moments))


def _table(arrays: Sequence[Array]) -> Table:
    logical = any(array.logical for array in arrays)
    titles = ["array", "shape", *["logical axes"] * logical, "mesh axes", "shard"]
    table = _grid(
        *(Column(title, overflow="fold") for title in titles), Column("a device", justify="right", no_wrap=True)
    )
    for array in arrays:
        axes = ", ".join((axis or "-").removeprefix("activation_") for axis in array.logical or ())
        cells = [short_name(array.path), shape_text(array), *[axes] * logical, array.split]
        cells += [f"[{','.join(map(str, array.shard_shape))}]", format_bytes(array.device_bytes)]
        table.add_row(*map(plain, cells))
    return table


def _grid(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def summary(difference: Difference) -> str:
    counts = collections.Counter(change.kind for change in (*difference.state, *difference.activations))
    changes = ", ".join(f"{count} {kind}{' differently' * (kind == 'split')}" for kind, count in counts.items())
    before, after = (format_bytes(side.state_bytes) for side in (difference.before, difference.after))
    state = f"{before} → {after} a device ({format_growth(difference.growth_bytes)})"
    return f"{changes or 'no array changed'}; state {state if difference.growth_bytes else f'{before} a device'}"


def remarks(difference: Difference) -> list[str]:
    before, after = (mesh_text(side.mesh) for side in (difference.before, difference.after))
    assumed = "A dump gives no types, so every element of the state counts as 4 bytes."
    return [f"Mesh: {before} → {after}"] * (before != after) + [assumed] * difference.types_assumed


def rows(changes: list[Change]) -> list[tuple[str, str, str, str]]:
    """Kind, array, what changed and its cost. Renames come last, and only the first few."""
    renames = [change for change in changes if change.kind == "renamed"]
    shown = list(map(_row, changes[: len(changes) - len(renames)] + renames[:_SHOWN_RENAMES]))
    more = len(renames) - _SHOWN_RENAMES
    return shown + [("renamed", f"and {more} more, which --json lists", "", "")] * (more > 0)


def _row(change: Change) -> tuple[str, str, str, str]:
    sides = [array for array in (change.before, change.after) if array]
    names = dict.fromkeys(short_name(array.path) for array in sides)
    shapes, splits = (dict.fromkeys(texts) for texts in (map(shape_text, sides), (array.split for array in sides)))
    what = f"{' → '.join(shapes)} {' → '.join(splits)}"
    if change.kind == "split":
        what += f", shard {' → '.join(str(list(array.shard_shape)).replace(' ', '') for array in sides)}"
    return change.kind, " → ".join(names), what, format_growth(change.bytes) if change.bytes else ""


def difference(found: Difference) -> RenderableType:
    word = ("SAME", "bold green") if found.same else ("DIFFERENT", "bold red")
    parts: list[RenderableType] = [
        Text.assemble(word, "  ", summary(found)),
        *(plain(r, "dim") for r in remarks(found)),
    ]
    for title, changes in (("State", found.state), ("Activations", found.activations)):
        folded = (Column(name, overflow="fold") for name in ("array", "layout"))
        table = _grid(Column("change", no_wrap=True), *folded, Column("a device", justify="right", no_wrap=True))
        for row in rows(changes):
            table.add_row(*map(plain, row))
        parts += section(title, table) if changes else []
    return Group(*parts)
