"""`podfit explain PATH`: the report for another tool's dump, or for the error in its log."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from podfit._src.analysis import dump, exhaustion, findings, memory, modules, partition, roles
from podfit._src.analysis.modules import Dumped
from podfit._src.api import dumped_target, labels, verdict
from podfit._src.api.request import Request
from podfit._src.errors import Faults, PodfitError, did_you_mean
from podfit._src.files import read_bounded
from podfit._src.options import Choice, Options
from podfit._src.program import Program, Step
from podfit._src.report import Finding, Memory, Report
from podfit._src.settings import keys, schema
from podfit._src.settings.schema import CompileSettings
from podfit._src.sizes import format_bytes
from podfit._src.targets import limits, names
from podfit._src.targets.target import Platform, Target
from podfit._src.worker.protocol import Lowered

MAX_LOG_BYTES = 256 * 2**20
NOTES_NAME = "podfit.json"  # what a command's own JAX knew of a step, beside its dump

_KEYS = ("memory_limit", "host_memory_limit", "compile_topology_num_slices")
_UNKNOWN = Target("unknown", "cpu", "unknown device", 1, 1, 1)


@dataclasses.dataclass(frozen=True)
class Question:
    label: str
    target: Target | None
    settings: CompileSettings
    module: str | None


class _Notes(BaseModel):
    step: Step
    options: dict[str, Choice]
    environment: dict[str, str]
    versions: dict[str, str]


def question(
    words: Sequence[str], command: Sequence[str], target: str | None, module: str | None, faults: Faults
) -> tuple[Question, str]:
    """The question, and the path in it if there is no command."""
    pairs = [word.partition("=") for word in words if word.partition("=")[0] in _KEYS]
    paths = [word for word in words if word.partition("=")[0] not in _KEYS]
    if len(paths) + bool(command) != 1:
        faults.append(f"Give one dump or log, or a command after --. The only settings are {', '.join(_KEYS)}.")
    settings, _ = schema.validate(CompileSettings, {key: value for key, _, value in pairs}, faults)
    described = None
    with faults.gathering():
        if target is not None:
            described = names.resolve(target, settings.compile_topology_num_slices)
            if described.iree:
                raise PodfitError(f"-t {described.name}: explain reads XLA's dumps. For IREE, use `podfit check`.")
            limits.device_limit(described, os.environ, settings.memory_limit)
    faults.raise_any()
    label = keys.without_secrets(command) if command else paths[0]
    return Question(label, described, settings, module), "".join(paths)


def of_path(question: Question, path: Path) -> Report:
    if not path.exists():
        raise PodfitError(f"{path}: no such folder or file. Give an XLA dump, a log, or a command after --.")
    if found := modules.under(path):
        return of_module(question, choose(question, found), among=found)
    if path.is_dir():
        return unanswered(question, f"{path} holds no XLA dump. XLA_FLAGS=--xla_dump_to=DIR makes one.")
    log = read_bounded(str(path), MAX_LOG_BYTES).decode(errors="replace")
    return of_log(question, log) or unanswered(
        question, f"{path} is no file of an XLA dump, and holds no out-of-memory error of a device with its figures."
    )


def choose(question: Question, found: list[Dumped]) -> Dumped:
    if question.module is None:
        return modules.train_step(found)
    if called := [module for module in found if module.is_called(question.module)]:
        return modules.train_step(called)
    known = sorted({module.name for module in found})
    hint = did_you_mean(question.module, known) or f" There are {', '.join(known[:20]) or 'none'}."
    raise PodfitError(f"--module {question.module[:80]}: no such module.{hint}")


def of_module(question: Question, module: Dumped, *, among: list[Dumped], log: str = "") -> Report:
    try:
        return read_module(question, module, among=among, log=log)
    except dump.UnreadableDump as error:
        return unanswered(question, f"{module.name}: {error}.")


def read_module(question: Question, module: Dumped, *, among: list[Dumped], log: str) -> Report:
    """Raises `UnreadableDump` for one that is not whole."""
    if not module.middle:
        raise dump.UnreadableDump("the dump ends before the compiler had assigned its buffers")
    if (platform := module.platform) is None:
        raise dump.UnreadableDump("its files do not show whether it is for a TPU, a GPU or a CPU")
    notes_file = module.start.with_name(NOTES_NAME)
    notes = _Notes.model_validate_json(notes_file.read_bytes()) if notes_file.is_file() else None
    remarks = ["This is from the buffer assignment, so it speaks for device memory only."]
    if len(among) > 1 and question.module is None:
        sure = "" if module.looks_like_training else "None looks like a train step. "
        remarks.append(f"{sure}{module.name} was picked from {len(among)} modules; --module chooses another.")

    dump.check_ends(module.stem)
    totals = dump.totals_alone(module.stem) if platform == "tpu" else None
    whole = None if totals else dump.read(module.stem, platform)
    target = dumped_target.of_module(module, platform, whole.module.devices if whole else None, question.target)
    devices = whole.module.devices if whole else target.devices
    step = notes.step if notes else Step("", devices, (), dcn_groups=dumped_target.dcn_groups(module, target, devices))
    step = dataclasses.replace(step, name=module.name)
    options: Options = notes.options if notes else {}
    lowered = Lowered((step,), {step.name: options}, notes.environment if notes else os.environ, None)
    evidence = verdict.Evidence(_request(question, target), lowered)
    if whole:
        evidence.add_dump(evidence.outcomes[0], whole, log)
    elif totals:
        evidence.add_totals(evidence.outcomes[0], *totals)
        remarks.append("Only the memory report is here. Roles, sources and time need the dump's other files.")
    evidence.outcomes[0].partition = partition.beside(module.stem)
    report = evidence.report()
    if report.verdict == "compiled" and platform != "cpu":
        remarks.append("The dump does not say which device it is for. -t gives a limit, and an estimate of time.")
    remarks += [note for note in report.notes if note != verdict.ENDED_EARLY]
    return labels.with_variable_names(report).model_copy(
        update={"notes": remarks, "versions": notes.versions if notes else {}}
    )


def of_log(question: Question, log: str) -> Report | None:
    if not (found := exhaustion.read(log.replace("\r\n", "\n"))):
        return None
    if question.target:
        dumped_target.check(question.target, found.platform, found.limit_bytes if found.space == "hbm" else None)
    if found.space == "vmem":
        overflow = [findings.vmem_overflow(found.needed_bytes, found.limit_bytes or 0)]
        reason = "A kernel ran out of VMEM, so the compile failed. The log says nothing of HBM."
        return _plain(question, found.platform, verdict="no_answer", reason=reason, findings=overflow)
    total = max(found.needed_bytes, sum(buffer.bytes for buffer in found.largest))
    figures = Memory(
        total_bytes=total,
        limit_bytes=found.limit_bytes,
        limit_origin="what the error message says" if found.limit_bytes else None,
        by_role=memory.by_role(found.largest, total, rest=roles.UNATTRIBUTED),
        buffers=memory.listed(found.largest),
        origin="compiler_error",
    )
    what = "may leave out the arguments" if found.limit_bytes else f"is one request, for {format_bytes(total)}"
    noted: list[Finding] = findings.find(found.largest, Step("", 1, ()), total)
    return _plain(
        question,
        found.platform,
        verdict="does_not_fit",
        stage="buffer_assignment",
        reason=verdict.gist(found.message),
        memory=figures,
        findings=noted,
        notes=[f"The error's figure {what}. A dump gives the whole: run the command under `podfit explain --`."],
        notices=["memory_limit: no effect on an error that has happened."] * bool(question.settings.memory_limit),
    )


def unanswered(question: Question, reason: str) -> Report:
    return _plain(question, None, verdict="no_answer", reason=reason)


def _plain(question: Question, platform: Platform | None, **fields: Any) -> Report:
    guess = (
        dataclasses.replace(_UNKNOWN, name=platform, platform=platform, device_kind=platform.upper())
        if platform
        else _UNKNOWN
    )
    return verdict.report_for(_request(question, question.target or guess), **fields).model_copy(
        update={"versions": {}}
    )


def _request(question: Question, target: Target) -> Request:
    return Request(Program(question.label), target, question.settings, {}, {}, [])
