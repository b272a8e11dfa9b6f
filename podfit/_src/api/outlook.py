"""All that a dump says beside memory: communication, cost and how arrays are split."""

import dataclasses
from typing import Any

from podfit._src.analysis import cost, meshes, resharding
from podfit._src.analysis.dump import Dump
from podfit._src.api.request import Request
from podfit._src.program import Program, Step
from podfit._src.report import Finding, SplitArray
from podfit._src.settings import model_flops

_MAX_LISTED_ARRAYS = 500


@dataclasses.dataclass(frozen=True)
class Outlook:
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the report
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def of(request: Request, step: Step, dump: Dump, log: str) -> Outlook:
    try:
        return _read(request, step, dump, log)
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        # An instruction of a form that we do not know must not cost the verdict on memory.
        return Outlook(notes=[f"Collectives and time could not be read from this dump ({type(error).__name__})."])


def _read(request: Request, step: Step, dump: Dump, log: str) -> Outlook:
    source, useful = request.source, None
    if not isinstance(source, Program):
        tokens = source.microbatch * source.accumulation * source.settings.max_target_length
        useful = cost.Useful(tokens, model_flops.of_step(source))
    mesh = meshes.named_in(dump.unoptimized, step.devices)
    collectives, costs, findings = cost.analyse(dump.module, mesh, step, request.target, useful)
    largest = sorted(meshes.arguments_in(dump.unoptimized, mesh), key=lambda array: -array.device_bytes)
    arrays = [
        SplitArray(
            name=array.path,
            shape=f"{array.dtype}[{','.join(map(str, array.shape))}]",
            split=array.split,
            shard_shape=list(array.shard_shape),
            bytes=array.device_bytes,
        )
        for array in largest[:_MAX_LISTED_ARRAYS]
        if mesh or step.devices == 1
    ]
    live = {axis: size for axis, size in mesh.items() if size > 1}
    fields = {"collectives": collectives, "cost": costs, "mesh": live, "arrays": arrays}
    return Outlook(fields, resharding.involuntary(log, dump.module, mesh, step.home) + findings)
