"""IREE in the worker: a step is lowered as for CPUs, partitioned, scheduled and compiled."""

import dataclasses
import re
from pathlib import Path

import jax

from podfit._src import jax_private
from podfit._src.backends import xla
from podfit._src.backends.iree import compiler, partitioning
from podfit._src.backends.iree.partitioning import PerDevice
from podfit._src.options import Options
from podfit._src.program import Step
from podfit._src.targets.iree import Device


class Backend(xla.Backend):
    @property
    def _device(self) -> Device:
        assert self.target.iree
        return self.target.iree

    def check_environment(self) -> None:
        """IREE reads no variables."""

    def _with_defaults(self, text: str, chosen: Options) -> Options:
        return compiler.in_force(self._device, chosen)

    def split(self, lowering: xla.Lowering) -> PerDevice:
        return partitioning.split(lowering.lowered, self._device)

    def reference(self, lowering: xla.Lowering) -> jax.stages.Compiled:
        """XLA's executable, whose results IREE's must equal."""
        return jax_private.compile_afresh(lowering.lowered, {}, jax.devices()[: lowering.step.devices])


def as_split(step: Step, program: PerDevice) -> Step:
    """With each argument's part as the partitioner chose it. IREE has one memory."""
    arguments = (
        dataclasses.replace(argument, shard_shape=tuple(sharding.shard_shape(argument.shape)), on_host=False)
        for argument, sharding in zip(step.arguments, program.in_shardings, strict=True)
    )
    return dataclasses.replace(step, arguments=tuple(arguments))


def file_stem(folder: Path, step_name: str) -> Path:
    """As XLA names a module, so that the `dump_*` keys find it."""
    folder.mkdir(exist_ok=True)
    return folder / f"jit_{re.sub(r'[^A-Za-z0-9_-]', '_', step_name)[:100]}"
