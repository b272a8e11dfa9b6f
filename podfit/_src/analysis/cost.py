"""A step's collectives, FLOPs, traffic and estimated time, as the report gives them."""

import collections
import dataclasses
import re
from typing import Any

from podfit._src.analysis import meshes, origins, schedule, timing
from podfit._src.analysis.hlo import Instruction, Module
from podfit._src.analysis.schedule import Compute, Repeat, Transfer, Work
from podfit._src.program import Step
from podfit._src.report import Collective, Cost, Finding
from podfit._src.sizes import format_bytes
from podfit._src.targets import speeds
from podfit._src.targets.target import Target

_LARGE_TRANSFER_BYTES = 16 * 2**20
# Real steps over the estimate. On GPUs it covers every leave-one-out error; nominal speeds are seldom reached.
_RANGE = {"gpu": (0.8, 1.35), "tpu": (0.8, 2.0)}


@dataclasses.dataclass(frozen=True)
class Useful:
    """What a model's own arithmetic says of one step, over all devices."""

    tokens: int
    flops: float


def analyse(
    module: Module, mesh: meshes.Mesh, step: Step, target: Target, useful: Useful | None
) -> tuple[list[Collective], Cost, list[Finding]]:
    work = schedule.read(module, step.kernels)
    clock = timing.Clock.of(target, step.dcn_groups)
    collectives = _collectives(module, work, mesh, step, clock)
    fields = _counts(work, useful, step.devices)
    if clock and (peak := speeds.of(target)):
        fields |= _times(clock.seconds_by_cause(work), fields["model_flops"] / peak.bf16, target, useful)
    return collectives, Cost(**fields, notes=_notes(work, target, timed=bool(clock))), _dcn_in_loop(collectives)


def _is_recomputed(instruction: Instruction) -> bool:
    """By JAX's remat, or by the compiler's own."""
    return "rematted_computation" in instruction.op_name or bool(re.search(r"\.remat\d*(\.|$)", instruction.name))


def _counts(work: list[Work], useful: Useful | None, devices: int) -> dict[str, Any]:
    flops = recomputed = hbm = host = 0.0
    for piece, times, _ in schedule.flattened(work):
        if isinstance(piece, Compute):
            hbm += piece.hbm_bytes * times
            for matmul, count in piece.matmuls:
                again = _is_recomputed(matmul) or _is_recomputed(piece.instruction)
                flops += count.flops * times
                recomputed += (count.flops if again else count.repeated) * times
        elif isinstance(piece, Transfer) and piece.kind == "host":
            host += piece.bytes * times
    model = useful.flops / devices if useful else flops - recomputed
    counts = {
        "flops": flops,
        "recomputed_flops": recomputed,
        "model_flops": model,
        "hbm_bytes": hbm,
        "host_bytes": host,
    }
    return {name: round(count) for name, count in counts.items()}


def _times(by_cause: dict[str, float], at_peak: float, target: Target, useful: Useful | None) -> dict[str, Any]:
    if not (seconds := sum(by_cause.values())):
        return {}
    return {
        "step_seconds": seconds,
        "step_seconds_range": [seconds * factor for factor in _RANGE[target.platform]],
        "seconds_by_cause": by_cause,
        "bound_by": max(by_cause, key=by_cause.__getitem__),
        "tokens_per_second": useful and useful.tokens / seconds,
        "mfu": at_peak / seconds,
        "calibrated": target.platform == "gpu",
    }


def _notes(work: list[Work], target: Target, *, timed: bool) -> list[str]:
    pieces = [piece for piece, _, _ in schedule.flattened(work)]
    kernels = [
        (call, count) for it in pieces if isinstance(it, Compute) for call, count in it.matmuls if count.is_kernel
    ]
    loops = sum(isinstance(piece, Repeat) and not piece.known for piece in pieces)
    opaque = sum(not count.known for _, count in kernels)
    notes = {
        f"Loops whose trips depend on data ({loops}) count once, so the step costs more.": loops,
        f"Kernels whose FLOPs are not in the dump ({opaque}) count none, so the step costs more.": opaque,
        "The time is from nominal TPU figures, and is not calibrated.": timed and target.platform == "tpu",
        "Pallas kernels are timed as if they were as efficient as cuDNN's attention.": (
            timed and target.platform == "gpu" and any("triton" in call.attributes[:200] for call, _ in kernels)
        ),
        "There is no time estimate, since podfit has no speeds for this device.": not timed,
    }
    return [note for note, applies in notes.items() if applies]


def _collectives(
    module: Module, work: list[Work], mesh: meshes.Mesh, step: Step, clock: timing.Clock | None
) -> list[Collective]:
    """Those that differ only in their layer are one row."""
    counts: dict[tuple[Any, ...], float] = collections.defaultdict(float)
    for piece, times, in_loop in schedule.flattened(work):
        if isinstance(piece, Transfer) and piece.kind != "host" and len(piece.groups[0]) > 1 and times:
            described = origins.cause_of(module, piece.instruction)
            fields = {
                "kind": piece.kind,
                "axes": meshes.axes_of(piece.groups, mesh),
                "link": "dcn" if timing.spans(piece, step.dcn_groups) > 1 else "ici",
                "devices": len(piece.groups[0]),
                "bytes_each": piece.bytes,
                "seconds": clock and clock.transferring(piece),
                "in_loop": in_loop,
                "name": origins.label(described),
                "source": origins.source(described, step.home),
            }
            counts[tuple(fields.items())] += times
    rows = []
    for key, count in counts.items():
        row = dict(key)
        totals = {"bytes": round(row["bytes_each"] * count), "seconds": row["seconds"] and row["seconds"] * count}
        rows.append(Collective(**row | totals, count=max(round(count), 1)))
    return sorted(rows, key=lambda row: -row.bytes)


def _dcn_in_loop(collectives: list[Collective]) -> list[Finding]:
    large = [
        row for row in collectives if row.link == "dcn" and row.in_loop and row.bytes_each >= _LARGE_TRANSFER_BYTES
    ]
    if not large:
        return []
    first = large[0]
    over = f" over {'×'.join(first.axes)}" * bool(first.axes)
    at = f", {origins.short(first.source)}" * bool(first.source)
    message = (
        f"{format_bytes(sum(row.bytes for row in large))} a step cross DCN inside a loop, most of all by {first.kind}"
        f"{over} ({first.count} × {format_bytes(first.bytes_each)}{at}). "
        "Unless compute hides that, keep the axis within a host or slice, or give each pass more work."
    )
    return [Finding(code="dcn_in_loop", message=message)]
