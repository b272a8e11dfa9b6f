"""The built-in model's settings, worked out for one target and checked against each other."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from podfit._src.errors import Faults
from podfit._src.settings import attention, mesh, remat, rules
from podfit._src.settings.architecture import Architecture, Axes
from podfit._src.settings.mesh import Split
from podfit._src.settings.models import Traits
from podfit._src.settings.rules import Spec
from podfit._src.settings.schema import CompileSettings, OptimizerSettings, Rules, RunSettings, Settings
from podfit._src.targets.target import Platform, Target

_NOT_SHAPING = (
    "model_name",
    "global_batch_size",
    "override_model_config",
    "override_logical_axis_rules",
    "sharding_tolerance",
)


@dataclasses.dataclass(frozen=True)
class Plan:
    settings: Settings
    platform: Platform
    model: Architecture
    mesh: mesh.MeshShape
    rules: Rules
    microbatch: int  # sequences in one pass, over all devices
    accumulation: int
    kept: remat.Kept | None
    attention: attention.Kernel

    def spec(self, axes: Axes) -> Spec:
        return rules.spec(axes, self.rules, self.mesh.sizes)

    def saved_settings(self) -> dict[str, Any]:
        """What an artifact keeps: all that was set, but for where and how one run reads and writes."""
        places = RunSettings.model_fields.keys() - OptimizerSettings.model_fields.keys()
        places |= {key for key in Settings.model_fields if key.startswith(("dump_", "compiled_"))}
        saved = self.settings.model_dump(mode="json", exclude_unset=True, exclude=places)
        return saved | (
            {"logical_axis_rules": json.loads(json.dumps(self.rules))} if "logical_axis_rules" in saved else {}
        )

    def identity(self) -> dict[str, Any]:
        """All that shapes the executable, as JSON. Settings that can say one thing in two ways are worked out."""
        shaping = Settings.model_fields.keys() - RunSettings.model_fields.keys() - CompileSettings.model_fields.keys()
        fields = self.settings.model_dump(
            include=shaping - set(_NOT_SHAPING) | {"compile_xla_flags", "compiler_options"}
        )
        for link, sizes in (("ici", self.mesh.ici), ("dcn", self.mesh.dcn)):
            fields |= {f"{link}_{axis}_parallelism": size for axis, size in sizes.items()}
        fields |= dataclasses.asdict(self.model.traits) | {
            "per_device_batch_size": self.microbatch / math.prod(self.mesh.sizes.values()),
            "gradient_accumulation_steps": self.accumulation,
            "attention": self.attention,
            "logical_axis_rules": self.rules,
            "mu_dtype": self.settings.mu_dtype or self.settings.weight_dtype,
        }
        return json.loads(json.dumps(fields))

    def input_spec(self, sizes: Mapping[str, int]) -> Spec:
        """How the tokens of one pass arrive."""
        if self.settings.data_sharding is None:
            return rules.spec(rules.TOKENS, self.rules, sizes)
        return tuple(tuple(a for a in axes if sizes.get(a, 1) > 1) for axes in self.settings.data_sharding)

    def splits(self, sizes: Mapping[str, int]) -> Iterator[Split]:
        length = self.settings.max_target_length
        yield from mesh.splits(self.model, self.microbatch, length, self.rules, sizes)
        if self.settings.data_sharding:
            for size, mesh_axes in zip((self.microbatch, length), self.input_spec(sizes), strict=False):
                yield Split("the input under data_sharding", size, mesh_axes)


def make(
    settings: Settings, traits: Traits, axis_rules: Rules, target: Target, faults: Faults, notices: list[str]
) -> Plan:
    """The plan, which is sound only if no fault was added."""
    mesh_faults = Faults()
    microbatch, accumulation = _batch(settings, target.devices, faults)
    plan = Plan(
        settings=settings,
        platform=target.platform,
        model=Architecture.of(settings, traits),
        mesh=mesh.fill(settings, target, mesh_faults),
        rules=axis_rules,
        microbatch=microbatch,
        accumulation=accumulation,
        kept=remat.kept(settings, faults, notices),
        attention=attention.kernel(settings, target, faults, notices),
    )
    plan.model.check(faults)
    _check_settings(settings, target, faults)
    _check_axis_names(plan, faults)
    mesh_faults += mesh.undivided(plan.splits(plan.mesh.sizes), plan.mesh.sizes)
    if mesh_faults:
        nearest = mesh.nearest_valid(plan.mesh, target, lambda sizes: not mesh.undivided(plan.splits(sizes), sizes))
        lines = "".join(f"\n  {shape.as_settings() or 'every *_parallelism=1'}" for shape in nearest)
        faults += [
            *mesh_faults,
            f"The nearest valid meshes:{lines}" if lines else f"No mesh over {target.name} divides these sizes.",
        ]
    elif settings.sharding_tolerance is not None:
        _check_replication(plan, settings.sharding_tolerance, faults)
    return plan


def _check_replication(plan: Plan, tolerance: float, faults: Faults) -> None:
    sizes = plan.mesh.sizes
    ways = sizes["fsdp"] * sizes["tensor"]
    excess = {}
    for name, weight in plan.model.named_weights().items():
        split = math.prod(sizes[axis] for axes in plan.spec(weight.axes) for axis in axes)
        excess[name] = math.prod(weight.shape) * (ways / split - 1) / plan.model.parameters
    if sum(excess.values()) > tolerance:
        names = [name for name in sorted(excess, key=lambda name: -excess[name]) if excess[name] > 0]
        faults.append(
            f"sharding_tolerance={tolerance:g}: a device holds {sum(excess.values()):.1%} more parameters than an even "
            f"split over {ways} would give. Not fully sharded: {', '.join(names)}."
        )


def _batch(settings: Settings, devices: int, faults: Faults) -> tuple[int, int]:
    per_device, steps, total = (
        settings.per_device_batch_size,
        settings.gradient_accumulation_steps,
        settings.global_batch_size,
    )
    given = settings.model_fields_set
    if total and "per_device_batch_size" not in given:
        if total % steps:
            faults.append(f"global_batch_size={total} does not divide into gradient_accumulation_steps={steps}.")
        return max(total // steps, 1), steps
    microbatch = round(per_device * devices)
    if microbatch < 1 or abs(microbatch - per_device * devices) > 1e-6:
        faults.append(
            f"per_device_batch_size={per_device:g} × {devices} devices is {per_device * devices:g} sequences. "
            "It must be a whole number."
        )
        return devices, steps
    if total and "gradient_accumulation_steps" not in given:
        steps = max(total // microbatch, 1)
    if total and total != microbatch * steps:
        faults.append(
            f"global_batch_size={total}, but per_device_batch_size={per_device:g} × {devices} devices × "
            f"gradient_accumulation_steps={steps} is {microbatch * steps}. Leave one of them out."
        )
    return microbatch, steps


def _check_settings(settings: Settings, target: Target, faults: Faults) -> None:
    if settings.global_parameter_scale.bit_count() != 1:
        faults.append(f"global_parameter_scale={settings.global_parameter_scale}: it must be a power of two.")
    if settings.max_target_length % settings.num_vocab_tiling:
        faults.append(
            f"num_vocab_tiling={settings.num_vocab_tiling} must divide max_target_length={settings.max_target_length}."
        )
    if settings.hardware and not settings.hardware.startswith(target.platform):
        faults.append(
            f"hardware={settings.hardware}, but {target.name} is a {target.platform.upper()} target. Leave it out."
        )


def _check_axis_names(plan: Plan, faults: Faults) -> None:
    settings = plan.settings
    rules.check_axes("mesh_axes", settings.mesh_axes, settings.mesh_axes, faults)
    for axis, size in plan.mesh.sizes.items():
        if size > 1 and axis not in settings.mesh_axes:
            faults.append(f"mesh_axes lacks {axis!r}, which has length {size}. Add it.")
    for name, axes in plan.rules:
        rules.check_axes(f"logical_axis_rules: {name}", axes, settings.mesh_axes, faults)
    if settings.data_sharding:
        rules.check_axes("data_sharding", sum(settings.data_sharding, ()), settings.mesh_axes, faults)
        if len(settings.data_sharding) > 2:
            faults.append("data_sharding has more than two entries, and the input has two dimensions.")
