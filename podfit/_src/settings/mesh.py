"""The mesh's shape, and whether every dimension divides over it."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from podfit._src.errors import Faults
from podfit._src.settings import rules
from podfit._src.settings.architecture import Architecture
from podfit._src.settings.schema import Rules, Settings
from podfit._src.targets.target import Target

AXES = ("data", "fsdp", "tensor")

_SETTING_OF_AXIS = {
    "vocab": "vocab_size",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "mlp": "base_mlp_dim",
    "embed": "base_emb_dim",
    "norm": "base_emb_dim",
    "layers": "base_num_decoder_layers",
    "length": "max_target_length",
    "kv": "head_dim",
    "batch": "the batch (per_device_batch_size × devices)",
}


@dataclasses.dataclass(frozen=True)
class MeshShape:
    ici: Mapping[str, int]
    dcn: Mapping[str, int]

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: self.ici[axis] * self.dcn[axis] for axis in AXES}

    def as_settings(self) -> str:
        """A command line that gives this mesh whatever was set before."""
        parts = (("ici", self.ici), ("dcn", self.dcn))
        return " ".join(
            f"{link}_{axis}_parallelism={sizes[axis]}"
            for link, sizes in parts
            if math.prod(sizes.values()) > 1
            for axis in AXES
        )


class Split(NamedTuple):
    """One dimension that has to divide over some mesh axes."""

    setting: str
    size: int
    mesh_axes: tuple[str, ...]


def fill(settings: Settings, target: Target, faults: Faults) -> MeshShape:
    """Give the -1 axis of each link the rest of its devices."""
    if target.platform == "gpu":
        ici, dcn = "GPUs of a host", "hosts"
    else:
        ici, dcn = "devices of a slice", "slices"
    return MeshShape(
        _fill(settings, "ici", target.ici_devices, f"{ici} on {target.name}", faults),
        _fill(settings, "dcn", target.dcn_groups, f"{dcn} on {target.name}", faults),
    )


def _fill(settings: Settings, link: str, count: int, what: str, faults: Faults) -> dict[str, int]:
    keys = {axis: f"{link}_{axis}_parallelism" for axis in AXES}
    sizes = {axis: getattr(settings, key) for axis, key in keys.items()}
    free = [axis for axis in AXES if sizes[axis] == -1]
    product = math.prod(size for size in sizes.values() if size != -1)
    written = " × ".join(f"{keys[axis]}={size}" for axis, size in sizes.items() if size not in (1, -1))
    rest = 1
    if len(free) > 1:
        faults.append(f"{' and '.join(keys[axis] for axis in free)} are each -1. Only one can take the rest.")
    elif product == 0 or (count % product if free else count != product):
        need = "divide" if free else "equal"
        faults.append(
            f"The {link.upper()} axes ({written or 'all 1'}) make {product}, which must {need} {count}, the {what}."
        )
    else:
        rest = count // product
    return {axis: rest if size == -1 else max(size, 1) for axis, size in sizes.items()}


def splits(
    model: Architecture, batch: int, length: int, axis_rules: Rules, sizes: Mapping[str, int]
) -> Iterator[Split]:
    """Every dimension of every weight and activation, with the mesh axes that split it."""
    arrays = [(weight.shape, weight.axes) for weight in model.all_weights()]
    arrays += [
        ((batch, length, model.width), rules.RESIDUAL),
        ((batch, length, model.heads, model.head_dim), rules.HEADS),
        ((batch, length, model.kv_heads, model.head_dim), rules.HEADS),
        ((batch, length, model.mlp), rules.HIDDEN),
        ((batch, length, model.vocabulary), rules.LOGITS),
    ]
    for shape, axes in arrays:
        for size, name, mesh_axes in zip(shape, axes, rules.spec(axes, axis_rules, sizes), strict=True):
            if mesh_axes:
                yield Split(_setting_of(str(name), size, model), size, mesh_axes)


def _setting_of(axis: str, size: int, model: Architecture) -> str:
    if "heads" in axis:
        return _SETTING_OF_AXIS["kv_heads" if size != model.heads or axis == "kv_heads" else "heads"]
    words = axis.split("_")
    word = next((w for w in ("batch", "length", "embed", *_SETTING_OF_AXIS) if w in words), None)
    return _SETTING_OF_AXIS[word] if word else axis


def undivided(dimensions: Iterator[Split], sizes: Mapping[str, int]) -> list[str]:
    faults = []
    for setting, size, mesh_axes in dict.fromkeys(dimensions):
        ways = math.prod(sizes[axis] for axis in mesh_axes)
        if size % ways:
            over = " × ".join(f"{axis}={sizes[axis]}" for axis in mesh_axes)
            faults.append(
                f"{setting} is {size}, which does not divide over {over}. "
                f"It needs a multiple of {ways}, such as {size + ways - size % ways}, or another mesh."
            )
    return faults


def nearest_valid(wanted: MeshShape, target: Target, is_valid: Callable[[Mapping[str, int]], bool]) -> list[MeshShape]:
    """Up to three meshes over the target that are valid, closest to `wanted` first."""

    def distance(mesh: MeshShape) -> tuple[float, int]:
        pairs = ((mesh.ici, wanted.ici), (mesh.dcn, wanted.dcn))
        moved = sum(abs(math.log2(ours[axis] / theirs[axis])) for ours, theirs in pairs for axis in AXES)
        # Among equals, FSDP is the better use of a device: it saves memory.
        return round(moved, 6), -mesh.sizes["fsdp"]

    meshes = [MeshShape(ici, dcn) for ici in _factorings(target.ici_devices) for dcn in _factorings(target.dcn_groups)]
    found: list[MeshShape] = []
    tried = set()
    for mesh in sorted(meshes, key=distance):
        sizes = tuple(mesh.sizes.values())
        if sizes not in tried and is_valid(mesh.sizes):
            found.append(mesh)
        tried.add(sizes)
        if len(found) == 3:
            break
    return found


def _factorings(count: int) -> list[dict[str, int]]:
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    return [
        dict(zip(AXES, (data, count // (data * tensor), tensor), strict=True))
        for data in divisors
        for tensor in divisors
        if count % (data * tensor) == 0
    ]
