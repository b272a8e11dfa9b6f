"""The device mesh, and shardings over it from logical axes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podfit._src.errors import PodfitError
from podfit._src.settings.architecture import Axes
from podfit._src.settings.plan import Plan
from podfit._src.settings.rules import Spec


def make_mesh(plan: Plan, devices: Sequence[Any]) -> Mesh:
    names = plan.settings.mesh_axes
    ici, dcn = ([sizes.get(name, 1) for name in names] for sizes in (plan.mesh.ici, plan.mesh.dcn))
    if plan.platform != "tpu":  # neighbours in the list share a host, and nothing else about their order matters
        pairs = [axis for index in range(len(names)) for axis in (index, index + len(names))]
        return Mesh(np.array(devices).reshape(dcn + ici).transpose(pairs).reshape(np.multiply(dcn, ici)), names)
    split = plan.settings.allow_split_physical_axes
    try:
        if np.prod(dcn) == 1:
            return Mesh(mesh_utils.create_device_mesh(ici, devices, allow_split_physical_axes=split), names)
        return Mesh(mesh_utils.create_hybrid_device_mesh(ici, dcn, devices, allow_split_physical_axes=split), names)
    except NotImplementedError:
        sides = "x".join(str(max(side) + 1) for side in zip(*(device.coords for device in devices), strict=True))
        raise PodfitError(
            f"The mesh {plan.mesh.as_settings()} cuts through an axis of the slice's {sides} torus. "
            "Set allow_split_physical_axes=true, or choose lengths that are products of its sides."
        ) from None


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


class Layout:
    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        self.plan, self.mesh = plan, mesh

    def spec(self, axes: Axes) -> PartitionSpec:
        return partition_spec(self.plan.spec(axes))

    def sharding(self, axes: Axes = (), *, on_host: bool = False) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(axes), memory_kind="pinned_host" if on_host else None)

    def constrain(self, array: jax.Array, axes: Axes) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(axes))
