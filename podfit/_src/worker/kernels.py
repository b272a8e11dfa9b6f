"""The worker's part of `podfit kernels`: lower the program with its kernels watched, then examine them."""

from collections.abc import Callable

import jax
from jax.experimental.pallas import tpu as pltpu

from podfit._src import pallas_private, versions
from podfit._src.analysis import failures
from podfit._src.backends import xla
from podfit._src.errors import NoAnswer, PodfitError
from podfit._src.kernel_report import Inquiry
from podfit._src.kernels import examine, vmem
from podfit._src.kernels.lowering import Modules
from podfit._src.worker.protocol import Examined

_NOT_A_TPU = {
    "gpu": "It is a GPU kernel, and only TPU kernels are checked.",
    "cpu": "On a CPU it is only interpreted. Give a TPU target, such as -t v5e-8.",
}


def examine_program(backend: xla.Backend, lower: Callable[[], list[xla.Lowering]], inquiry: Inquiry) -> Examined:
    target, modules = backend.target, Modules()
    with modules.watching(never_interpret=target.platform == "tpu"):
        lowerings = lower()
    jaxprs = [pallas_private.closed_jaxpr_of(each.lowered) for each in lowerings]
    if None in jaxprs:
        raise NoAnswer("The program's jaxpr is not known. Return jax.jit(...).trace(...) from it.")
    if target.platform != "tpu":
        why = _NOT_A_TPU.get(target.platform, _NOT_A_TPU["cpu"])
        return Examined(*examine.examine(jaxprs, why, inquiry, modules), [])
    with jax.default_device(jax.devices()[0]):
        info = pltpu.get_tpu_info()
    option = lowerings[0].options.get(vmem.LIMIT_OPTION)
    if option and not str(option.value).lstrip("-").isdigit():
        raise PodfitError(f"{vmem.LIMIT_OPTION}={option.value}: give a whole number.")
    limits = vmem.Limits.of(info.generation, info.vmem_capacity_bytes, int(option.value) if option else None)
    compiled, notes = _compiled(backend, lowerings)
    return Examined(*examine.examine(jaxprs, examine.Chip(info.num_cores, limits), inquiry, modules, compiled), notes)


def _compiled(backend: xla.Backend, lowerings: list[xla.Lowering]) -> tuple[str, list[str]]:
    """The compiled modules, for their VMEM figures, and what to say about them."""
    if not backend.target.attached and versions.missing_compiler("tpu"):
        return "", ["Lowered, not compiled: libtpu is not installed, so VMEM is a lower bound."]
    backend.start_compiler()
    try:
        return "\n".join(backend.compile(each, None).as_text() or "" for each in lowerings), ["Compiled, not run."]
    except Exception as error:
        what = "ran out of VMEM" if (over := failures.exhausted(str(error))) and over.space == "vmem" else "failed"
        return "", [f"The compiler {what}, so VMEM is a lower bound: {str(error).strip().splitlines()[0][:300]}"]
