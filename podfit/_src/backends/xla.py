"""XLA as a back end: makes JAX describe a target, and lowers and compiles for it."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from podfit._src import jax_private
from podfit._src.backends import gpu, reuse, stand_ins, tpu
from podfit._src.errors import PodfitError
from podfit._src.options import FLAG_VARIABLES, Choice, Options, OptionValue, from_environment
from podfit._src.program import Argument, Step
from podfit._src.targets.limits import FRACTION_VARIABLES
from podfit._src.targets.target import Target

_JIT = "jax.jit"
# Whatever else the user's flags ask of a dump, we need this module, as text and with its source lines.
_DUMP_OPTIONS = {
    "xla_dump_hlo_as_text": True,
    "xla_dump_hlo_module_re": ".*",
    "xla_dump_max_hlo_modules": -1,
    "xla_dump_disable_metadata": False,
    "xla_dump_include_timestamp": False,
    "xla_enable_dumping": True,
}


@dataclasses.dataclass(frozen=True)
class Lowering:
    step: Step
    lowered: jax.stages.Lowered
    options: Options  # all that are in force
    callback: str | None  # an operation that calls back into Python

    @property
    def options_to_pass(self) -> dict[str, Any]:
        """The compiler reads the flags, and JAX the options of `jax.jit`, by themselves."""
        return {name: value for name, (value, source) in self.options.items() if source not in (*FLAG_VARIABLES, _JIT)}


class Backend:
    """Takes over this process's JAX, so there is one for each worker."""

    def __init__(self, target: Target, options: Options, *, may_tune: bool = False) -> None:
        self.target, self._options = target, options
        self.environment: Mapping[str, str] = os.environ  # from the start of JAX's backends, as it was then
        self._described = not target.attached and target.platform != "cpu"
        platforms = os.environ.get("JAX_PLATFORMS")
        gpu_allowed = not platforms or "cuda" in platforms or "gpu" in platforms
        self._may_tune = may_tune and bool(target.card) and gpu_allowed and jax_private.has_attached("gpu")
        jax.distributed.initialize = lambda *args, **keywords: None  # there are no other processes to wait for
        jax_private.when_backends_start(self._prepare, self._client if self._described else None)
        jax_private.lower_for(target.platform if self._described else None)
        if self._described:
            jax_private.compute_on_cpu(target.platform)
            (gpu if target.card else tpu).prepare()

    def _prepare(self) -> None:
        self.environment = dict(os.environ)
        if self.target.attached:
            return
        if self._may_tune:
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        else:
            jax_private.skip_cuda_libraries()
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_platform_name", "")
        if not self._described:
            jax.config.update("jax_num_cpu_devices", self.target.devices)
            if self.target.slices > 1:
                jax_private.give_cpu_devices_slices(self.target.ici_devices)

    def _client(self) -> stand_ins.Client:
        if self.target.card:
            client = gpu.client(self.target, self.target.card)
            client.tuner = gpu.attached_tuner(self.target.card) if self._may_tune else None
            return client
        assert self.target.tpu
        return tpu.client(self.target, self.target.tpu)

    @property
    def lacks_gpu(self) -> bool:
        """Whether this is a compile for GPUs with none to ask."""
        return self._described and bool(self.target.card) and jax.devices()[0].client.tuner is None

    @property
    def libtpu_limit_bytes(self) -> int | None:
        return getattr(jax.devices()[0], "device_memory_bytes_limit", None) if self.target.tpu else None

    def check_environment(self) -> None:
        """A real run reads these when JAX starts. Whether that is before or after the change, we cannot know."""
        names = (*FLAG_VARIABLES[: 2 if self.target.tpu else 1], *(FRACTION_VARIABLES if self.target.card else ()))
        for name in names:
            before, after = (set(variables.get(name, "").split()) for variables in (self.environment, os.environ))
            if before != after:
                raise PodfitError(
                    f"The program sets {name}={os.environ.get(name, '')!r} after JAX has started. "
                    "Set it at the top of the file, or in the shell."
                )

    def lower(self, name: str, staged: jax.stages.Traced | jax.stages.Lowered, home: str) -> Lowering:
        lowered = staged if isinstance(staged, jax.stages.Lowered) else self._lower(staged)
        signature = jax_private.signature(lowered)
        self._check_devices(name, signature)
        text = lowered.as_text(debug_info=True)
        results = {(aval.shape, aval.dtype) for aval in signature.results if hasattr(aval, "shape")}
        order = [device.id for device in signature.devices or ()]
        arguments, unused = (tuple(_arguments(rows, results)) for rows in (signature.arguments, signature.unused))
        fingerprint = hashlib.sha256(repr((text, order, arguments, unused, _jax_settings())).encode()).hexdigest()
        callback = reuse.callback_in(text, has_callbacks=signature.has_callbacks)
        remarks = (*reuse.uncacheable(text, callback), *reuse.recompiles(lowered, None))
        step = Step(
            name, signature.device_count, arguments, unused, signature.leading_tokens, fingerprint, remarks, home
        )
        own = {option: Choice(_plain(value), _JIT) for option, value in signature.options.items()}
        chosen = from_environment(self.environment, self.target.platform) | own | self._options
        defaults = gpu.default_options(text, chosen) if self.lacks_gpu else {}
        return Lowering(step, lowered, {name: Choice(on, "podfit") for name, on in defaults.items()} | chosen, callback)

    def _lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        try:
            return traced.lower()
        except ValueError as error:
            if "lowering_platforms" not in str(error):
                raise
        return traced.lower(lowering_platforms=(self._platform,))  # over an abstract mesh JAX has to be told

    @property
    def _platform(self) -> str:
        return "cuda" if self.target.platform == "gpu" else self.target.platform

    def _check_devices(self, name: str, signature: jax_private.Signature) -> None:
        ours = set(jax.devices())
        if signature.has_references and tuple(signature.platforms) != (self._platform,):
            raise PodfitError(f"{name} uses a jax.Ref that was made outside it, on the CPU. Pass and donate an array.")
        if tuple(signature.platforms) != (self._platform,):
            found = f"is lowered for {', '.join(signature.platforms)}"
        elif signature.devices and not ours.issuperset(signature.devices):
            found = f"is traced for {next(device for device in signature.devices if device not in ours)}"
        elif signature.device_count > len(ours):
            found = f"is traced for {signature.device_count} devices"
        else:
            return
        raise PodfitError(
            f"{name} {found}, and the target is {self.target.name}. "
            "Build its mesh and shardings from the `devices` that it is given, or from jax.devices()."
        )

    def start_compiler(self) -> None:
        jax.config.update("jax_enable_compilation_cache", False)  # a hit would write no dump
        if self._described:
            client: Any = jax.devices()[0].client
            client.described()
            client.may_compile = True

    def compile(self, lowering: Lowering, dump_to: Path | None) -> jax.stages.Compiled:
        assignment = None
        if jax_private.signature(lowering.lowered).devices is None:
            assignment = tuple(jax.devices()[: lowering.step.devices])
            jax_private.assign_backend(lowering.lowered, assignment[0].client)
        options = lowering.options_to_pass | (dump_options(dump_to) if dump_to else {})
        return lowering.lowered.compile(options, device_assignment=assignment)

    def executable_bytes(self, compiled: jax.stages.Compiled) -> int | None:
        """Device memory by the executable's own count, where that is sound."""
        counts: Any = compiled.memory_analysis()
        if counts is None or self.target.platform == "tpu":  # on TPU the parts add up to more than the peak
            return None
        held = counts.argument_size_in_bytes + counts.output_size_in_bytes + counts.temp_size_in_bytes
        return int(held - counts.alias_size_in_bytes)


def write_jaxpr(lowered: jax.stages.Lowered, name: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    file_name = re.sub(r"[^\w-]", "_", name)[:100]
    (folder / f"{file_name}.jaxpr").write_text(str(jax_private.jaxpr_of(lowered)), encoding="utf-8")


def dump_options(folder: Path) -> dict[str, Any]:
    return {**_DUMP_OPTIONS, "xla_dump_to": str(folder)}


def attached_target() -> Target:
    devices = jax.devices()
    first = devices[0]
    groups = len({getattr(device, "slice_index", 0) for device in devices})
    return Target(
        name="local",
        platform=first.platform,
        device_kind=first.device_kind,
        ici_devices=len(devices) // groups,
        dcn_groups=groups,
        host_devices=jax.local_device_count(),
        attached=True,
        attached_limit_bytes=(jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
    )


def _arguments(rows: Sequence[tuple[str, Any, Any]], results: set[Any]) -> Iterable[Argument]:
    for name, aval, sharding in rows:
        if not hasattr(aval, "shape"):  # a token
            yield Argument(name, "token", (0,), 0, (0,))
            continue
        yield Argument(
            name=name,
            dtype=aval.str_short(short_dtypes=True).partition("[")[0].replace("<host>", ""),
            shape=tuple(aval.shape),
            item_bytes=jax_private.item_bytes(aval.dtype),
            shard_shape=tuple(sharding.shard_shape(aval.shape)) if sharding else None,
            on_host=bool(sharding and "host" in (sharding.memory_kind or "")),
            returned=(aval.shape, aval.dtype) in results,
        )


def _jax_settings() -> list[tuple[str, str]]:
    """A program may change these, and some reach the compiler without showing in the module."""
    return sorted((name, str(value)) for name, value in jax.config.values.items())


def _plain(value: Any) -> OptionValue:
    return value if isinstance(value, bool | int | float | str) else str(value)
