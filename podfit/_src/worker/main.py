"""The worker's one task: lower a job's steps, then compile them with dumping on."""

import contextlib
import faulthandler
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import jax

from podfit._src import options, versions
from podfit._src.backends import xla
from podfit._src.errors import PodfitError
from podfit._src.program import Program
from podfit._src.targets.limits import FRACTION_VARIABLES
from podfit._src.worker import protocol, user_program

Send = Callable[[protocol.Event], None]

_COMPILES_AT_ONCE = 2
_UNSAFE_RBG = "--xla_tpu_spmd_rng_bit_generator_unsafe=true"


def main(descriptor: int, folder: Path) -> None:
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    connection, lock = Connection(descriptor), threading.Lock()

    def send(event: protocol.Event) -> None:
        with lock:
            connection.send(event)

    try:
        job = connection.recv()
        if isinstance(job, protocol.DescribeAttached):
            send(xla.attached_target())
        else:
            _run(job, folder, send)
    except PodfitError as error:
        send(protocol.Refused(error.faults))
    except Exception as error:
        send(_failure(error))
    sys.stdout.flush()
    os._exit(0)  # tearing XLA down takes seconds, and there is nothing to save


def _run(job: protocol.Job, folder: Path, send: Send) -> None:
    sys.path[:0] = [entry for entry in job.import_path if entry not in sys.path]
    for name, value in job.jax_settings.items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    backend = xla.Backend(job.target)
    lowerings = _lower(job, backend, send)

    flags = options.from_environment(backend.environment, job.target.platform)
    in_force = {
        lowering.step.name: lowering.defaults | flags | lowering.own_options | job.options for lowering in lowerings
    }
    variables = {name: backend.environment[name] for name in FRACTION_VARIABLES if name in backend.environment}
    send(
        protocol.Lowered(
            tuple(lowering.step for lowering in lowerings), in_force, variables, backend.libtpu_limit_bytes
        )
    )
    if not job.target.attached and versions.missing_compiler(job.target.platform):
        return

    def compile_step(index: int) -> None:
        lowering = lowerings[index]
        # The compiler reads the flags, and JAX the options of `jax.jit`, by themselves.
        ours = {
            name: chosen.value for name, chosen in in_force[lowering.step.name].items() if chosen.source == "podfit"
        }
        ours |= {name: chosen.value for name, chosen in job.options.items()}
        try:
            send(protocol.Compiled(index, backend.compile(lowering, ours, protocol.dump_folder(folder, index))))
        except Exception as error:
            send(_failure(error, index))

    backend.start_compiler()
    with ThreadPoolExecutor(_COMPILES_AT_ONCE) as pool:
        pool.map(compile_step, range(len(lowerings)))


def _lower(job: protocol.Job, backend: xla.Backend, send: Send) -> list[xla.Lowering]:
    send(protocol.Progress("tracing"))
    blame: contextlib.AbstractContextManager[None]
    if isinstance(job.source, Program):
        steps, home = user_program.build(job.source)
        blame = user_program.blame(job.source, home)
    else:
        from podfit._src.llm import step as llm

        gc.disable()  # our own tracing makes no large cycles, and collecting takes a tenth of its time
        if job.target.platform == "tpu":
            os.environ["LIBTPU_INIT_ARGS"] = f"{_UNSAFE_RBG} {os.environ.get('LIBTPU_INIT_ARGS', '')}"
        steps, home = dict(llm.build(jax.devices(), job.source)), str(Path(llm.__file__).parent)
        blame = contextlib.nullcontext()
    send(protocol.Progress("lowering"))
    with blame:
        return [backend.lower(name, staged, home) for name, staged in steps.items()]


def _failure(error: Exception, step: int | None = None) -> protocol.Failed:
    traceback.print_exception(error)
    return protocol.Failed(f"{type(error).__name__}: {error}", step)
