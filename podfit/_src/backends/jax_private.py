"""Every use of JAX's private API, and every difference between its versions."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import cloud_tpu_init, core, pjit, xla_bridge
from jax._src import mesh as mesh_lib
from jax._src.interpreters import pxla
from jax._src.lib import xla_client

# Before this, sizing a radix sort asks a real GPU, and fails after the memory report.
SORTS_WITHOUT_A_GPU = jax.__version_info__ >= (0, 12, 1)
# From this on, cuDNN attention is refused unless the compiler is told not to load libraries.
LOADS_CUDNN_TO_COMPILE = jax.__version_info__ >= (0, 12, 1)


def when_backends_start(prepare: Callable[[], None], make_default: Callable[[], Any] | None) -> None:
    """Act when JAX first needs a backend, which is when it reads flags that a program set on import."""
    start = xla_bridge.backends
    started = False

    def backends() -> Any:
        nonlocal started
        if not started:
            started = True
            prepare()
            start()
            if make_default:
                client = make_default()
                xla_bridge._backends[client._raw_platform] = xla_bridge._default_backend = client
        return start()

    xla_bridge.backends = backends


def compute_on_cpu(platform: str) -> None:
    """With stand-ins as the default devices, run eager code on the CPU and trace all else for the target."""
    default_device, run_jitted, lower = (pxla.get_default_device, pjit._run_python_pjit, jax.stages.Traced.lower)
    jax.config.update("jax_default_device", "cpu")

    def get_default_device() -> Any:
        # Pallas asks this for the kind of chip.
        return default_device() if core.trace_state_clean() else jax.devices(platform)[0]

    def run_without_mesh(traced: Any, flat: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mesh = mesh_lib.get_concrete_mesh()
        small = all(aval.size <= 2**16 for aval in traced.params["jaxpr"].out_avals)
        if mesh.empty or not core.trace_state_clean() or not small:
            return run_jitted(traced, flat, function, args, kwargs)
        # Under `jax.set_mesh` even `jax.random.key(0)` would run on the target.
        with jax.set_mesh(None):
            results = function(*args, **kwargs)
        leaves, tree = jax.tree.flatten(results)
        return results, leaves, tree, flat, traced.params["jaxpr"], None, None, []

    def lower_for_target(self: jax.stages.Traced, **keywords: Any) -> jax.stages.Lowered:
        with jax.default_device(platform):
            return lower(self, **keywords)

    pxla.get_default_device = get_default_device
    pjit._run_python_pjit = run_without_mesh  # type: ignore[assignment]
    jax.stages.Traced.lower = lower_for_target  # type: ignore[method-assign]


def assume_cudnn(version: Callable[[], int]) -> None:
    """`version` is called whenever cuDNN attention is traced."""
    from jax._src.cudnn import fused_attention_stablehlo

    fused_attention_stablehlo.check_cudnn_version = version


def skip_cuda_libraries() -> None:
    """Only running needs cuBLAS, cuDNN and the like. Where they are installed, loading them takes 150 MB."""
    for name in ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13"):
        with contextlib.suppress(ImportError, AttributeError):
            plugin: Any = importlib.import_module(name)
            plugin._load = functools.partial(_load_only_the_runtime, plugin._load)


def _load_only_the_runtime(load: Callable[[str, list[str]], None], package: str, libraries: list[str]) -> None:
    load(package, [library for library in libraries if library.startswith("libcudart")])


def assume_tpu_vm() -> None:
    """Makes Pallas ask the installed libtpu which Mosaic version it reads."""
    cloud_tpu_init.running_in_cloud_tpu_vm = True


def give_cpu_devices_slices(devices_per_slice: int) -> None:
    xla_client.Device.slice_index = property(lambda device: device.id // devices_per_slice)  # type: ignore[attr-defined]


def device_list(devices: Sequence[Any]) -> Any:
    return xla_client.DeviceList(tuple(devices))


class Signature(NamedTuple):
    """A lowered program as the compiler will get it."""

    devices: Sequence[Any] | None  # None over an abstract mesh
    device_count: int
    platforms: Sequence[str]
    arguments: list[tuple[str, Any, Any]]  # name, abstract value, and sharding or None
    unused: list[tuple[str, Any, None]]
    results: Sequence[Any]
    leading_tokens: int
    options: dict[str, Any]  # those of the program's own `jax.jit`


def signature(lowered: jax.stages.Lowered) -> Signature:
    lowering: Any = lowered._lowering
    parts = lowering.compile_args
    everything, kept = parts["all_args_info"], sorted(parts["kept_var_idx"])
    names = list(everything.debug_info.safe_arg_names(len(everything.in_avals)))
    shardings = [s if isinstance(s, jax.sharding.Sharding) else None for s in parts["in_shardings"]]
    kept_names = [names[index] for index in kept]
    kept_names += [""] * (len(shardings) - len(kept))  # references that the program closes over
    return Signature(
        devices=None if lowering._device_list is None else tuple(lowering._device_list),
        device_count=parts["num_devices"],
        platforms=lowering._platforms,
        arguments=list(zip(kept_names, parts["global_in_avals"], shardings, strict=True)),
        unused=[(names[i], aval, None) for i, aval in enumerate(everything.in_avals) if i not in parts["kept_var_idx"]],
        results=parts["global_out_avals"],
        leading_tokens=len(parts["ordered_effects"]),
        options=dict(lowering._compiler_options_kvs),
    )


def assign_backend(lowered: jax.stages.Lowered, client: Any) -> None:
    """Over an abstract mesh JAX picks the CPU's client, and would compile for the CPU without a word."""
    lowered._lowering.compile_args["backend"] = client  # type: ignore[attr-defined]


def item_bytes(dtype: Any) -> float:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return float(dtype.itemsize)
    return jax.dtypes.itemsize_bits(dtype) / 8
