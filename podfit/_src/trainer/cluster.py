"""The processes and devices of a run."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import multihost_utils

from podfit._src import jax_private
from podfit._src.backends import tpu, xla
from podfit._src.errors import PodfitError
from podfit._src.flags import checking
from podfit._src.targets.target import Platform, Target
from podfit._src.trainer.recipe import Recipe

_AGREEMENT_SECONDS = 1800  # others may still be tracing or tokenizing


def start(recipe: Recipe) -> Target:
    """Join the other processes, if there are any, and return what is attached."""
    wanted = recipe.target
    if wanted is None:  # a wrong flag would end this process as JAX starts
        platforms: tuple[Platform, ...] = ("tpu", "gpu", "cpu")
        checking.require(recipe.flags, Target.any_local(next(filter(jax_private.has_attached, platforms))))
    if recipe.settings.hardware == "cpu" or (wanted and wanted.platform == "cpu"):
        jax.config.update("jax_platforms", "cpu")
    elif not jax.config.values["jax_platforms"] and not any(map(jax_private.has_attached, ("gpu", "tpu"))):
        jax.config.update("jax_platforms", "cpu")  # or the GPU compiler's plugin prints its search for a driver
    if jax.config.values["jax_platforms"] == "cpu":
        jax_private.skip_cuda_libraries()
    tpu.allow_unsafe_rbg()
    processes = 1 if recipe.settings.skip_jax_distributed_system else _join()
    if wanted and wanted.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", max(wanted.devices // processes, 1))
    attached = xla.attached_target()
    if wanted and not (recipe.artifact or wanted.iree) and not _is_attached(wanted, attached):
        raise PodfitError(
            f"The target is {wanted.name}, with {wanted.devices} × {wanted.device_kind}, and JAX finds "
            f"{attached.devices} × {attached.device_kind}. Leave the target out to train on those."
        )
    return wanted or attached


def _is_attached(wanted: Target, attached: Target) -> bool:
    # A GPU's full name differs between its boards, so go by the chip: "NVIDIA A100-SXM4-80GB" is an A100.
    chip = re.split("[ -]", wanted.device_kind)[1] if wanted.card else None
    same_kind = chip in attached.device_kind if chip else wanted.device_kind == attached.device_kind
    return same_kind and wanted.devices == attached.devices


def _join() -> int:
    """JAX finds Slurm, Open MPI, Kubernetes and TPU pods by itself. Anywhere else three variables say it."""
    given = [os.environ.get(name) for name in ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")]
    try:
        count, index = (int(text) if text else None for text in given[1:])
        jax.distributed.initialize(num_processes=count, process_id=index)
    except ValueError as error:
        if any(given) or "coordinator_address" not in str(error):
            raise PodfitError(
                f"Set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID together: {error}"
            ) from None
    return jax_private.process_count_before_backends()


def is_preempted(step: int) -> bool:
    """Among several processes JAX catches SIGTERM, and names one step at which all are to stop."""
    return jax.distributed.is_initialized() and multihost_utils.reached_preemption_sync_point(step)


def agree(topic: str, facts: Mapping[str, Any]) -> None:
    """Fail in every process if any two differ. Otherwise they would hang in a collective, or drift apart."""
    if jax.process_count() == 1:
        return
    first, *others = map(json.loads, jax_private.gather_texts(f"podfit/{topic}", json.dumps(facts), _AGREEMENT_SECONDS))
    for index, theirs in enumerate(others, 1):
        if keys := [key for key in first if first[key] != theirs.get(key)]:
            raise PodfitError(
                *(f"{key}: process 0 has {first[key]}, and process {index} has {theirs.get(key)}." for key in keys),
                "Every process must run the same program on the same data. No step was run.",
            )
