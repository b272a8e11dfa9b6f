"""The program that each device runs. IREE has no partitioner, so a sharded program goes through XLA's."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import hlo_to_stablehlo, ir

from podfit._src import jax_private
from podfit._src.backends.iree import rewriting
from podfit._src.errors import PodfitError
from podfit._src.options import dump_options
from podfit._src.report import Partition
from podfit._src.targets.iree import Device

_AFTER_PARTITIONING = "*after_spmd-partitioning*.hlo.pb"


@dataclasses.dataclass(frozen=True)
class PerDevice:
    stablehlo: str | bytes  # as JAX or the partitioner gave it
    text: str  # as IREE gets it
    obstacles: list[str]  # the operations in it that IREE cannot run
    partition: Partition
    devices: Sequence[Any]
    in_shardings: Sequence[Any]
    out_shardings: Sequence[Any]

    def portable_text(self) -> str:
        with jax_private.mlir_context():
            return str(ir.Module.parse(self.stablehlo))

    def require_runnable(self, name: str) -> None:
        if self.obstacles:
            export = " `podfit compile --stablehlo DIR` writes each device's program." * (len(self.devices) > 1)
            raise PodfitError(f"{name} uses {', '.join(self.obstacles[:10])}, which IREE cannot run.{export}")


def split(lowered: jax.stages.Lowered, device: Device) -> PerDevice:
    signature = jax_private.signature(lowered)
    devices = signature.devices or jax.devices("cpu")[: signature.device_count]
    module: str | bytes
    if len(devices) == 1:
        alone = jax_private.on_one_device(devices[0])
        sides = ([row[2] for row in signature.arguments], signature.result_shardings)
        ins, outs = ([it if signature.devices and it else alone for it in side] for side in sides)
        module, settings = lowered.as_text(debug_info=True), Partition()
    else:
        module, settings, compiled = _through_xla(lowered, devices)
        ins, outs, *_ = jax_private.executable_parts(compiled)  # type: ignore[assignment]
    text, obstacles = rewriting.for_iree(module, devices=len(devices), device=device)
    # NumPy gives each of these a byte, and IREE packs them.
    dtypes = (getattr(it, "dtype", bool) for it in (*(row[1] for row in signature.arguments), *signature.results))
    obstacles += sorted({f"{it} in its arguments or results" for it in dtypes if jax_private.item_bytes(it) < 1})
    return PerDevice(module, text, obstacles, settings, devices, ins, outs)


def _through_xla(lowered: jax.stages.Lowered, devices: Sequence[Any]) -> tuple[bytes, Partition, jax.stages.Compiled]:
    with tempfile.TemporaryDirectory(prefix="podfit-") as scratch:
        folder = Path(scratch)
        dumping = {"xla_dump_hlo_pass_re": "spmd-partitioning", "xla_dump_hlo_as_proto": True, **dump_options(folder)}
        settings: dict[str, Any] = {}
        with jax_private.hearing_partition_settings(settings.update):
            compiled = jax_private.compile_afresh(lowered, dumping | {"xla_backend_optimization_level": 0}, devices)
        dumped = max(folder.glob(_AFTER_PARTITIONING)).read_bytes()
    return hlo_to_stablehlo(jax_private.module_in(dumped)), Partition(**settings), compiled
