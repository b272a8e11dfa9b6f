"""From what the compiler said to a report. The only place where "fits" is decided."""

import dataclasses
from typing import Any, Literal

from podfit._src import versions
from podfit._src.analysis import failures, findings, memory, peak, roles, sorts
from podfit._src.analysis.dump import Dump
from podfit._src.analysis.streams import Footprint
from podfit._src.api import advice, maxtext, outlook
from podfit._src.api.outlook import Outlook
from podfit._src.api.request import Request
from podfit._src.flags import checking
from podfit._src.options import Options
from podfit._src.program import Program, Remark, Step
from podfit._src.report import Finding, Memory, ModelInfo, Option, Partition, Report, Stage, TargetInfo, Verdict
from podfit._src.settings import weights
from podfit._src.sizes import format_bytes
from podfit._src.targets import limits
from podfit._src.worker.protocol import Lowered

ENDED_EARLY = "The compile was ended early, so this speaks for device memory only."
_IREE_ADDS_UP = (
    "IREE's statistics add up all of a call's allocations, so the peak can be lower. It reuses no donated argument. "
    "Not counted: the caller's own copies of the arguments and results."
)
_AGREEMENT = 1.001  # between the dump's total and the executable's


@dataclasses.dataclass
class Outcome:
    """What is known so far of one step."""

    step: Step
    memory: Memory | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    outlook: Outlook | None = None
    partition: Partition | None = None
    uncounted_bytes: int = 0
    compiled: bool = False
    executable_bytes: int | None = None
    failure: str | None = None
    recompiles: tuple[Remark, ...] | None = None  # from the finished compile, which knows every sharding

    @property
    def remarks(self) -> list[Remark]:
        if self.recompiles is None:
            return list(self.step.remarks)
        return [*(remark for remark in self.step.remarks if remark.code != "recompiles"), *self.recompiles]

    @property
    def too_large(self) -> bool:
        over = self.memory is not None and (self.memory.over_device_limit or self.memory.over_host_limit)
        return over or self.exhausted("hbm") is not None

    def exhausted(self, space: str) -> failures.Exhausted | None:
        found = failures.exhausted(self.failure or "")
        return found if found and found.space == space else None


class Evidence:
    """Gathers the outcome of each step of one request."""

    def __init__(self, request: Request, lowered: Lowered) -> None:
        self.request, self.lowered = request, lowered
        self.outcomes = [Outcome(step) for step in lowered.steps]
        self.limit = limits.device_limit(
            request.target, lowered.environment, request.settings.memory_limit, lowered.libtpu_limit_bytes
        )

    def add_dump(self, outcome: Outcome, dump: Dump, log: str) -> None:
        fullest = peak.find(dump)
        held = memory.from_dump(dump, outcome.step, fullest)
        timeline = fullest.timeline(dump.device_bytes, len(dump.live.schedule))
        self._add(outcome, held, dump.device_bytes, dump.host_bytes, "compiler", timeline=timeline)
        # A built-in model's initialisation is only there to be measured.
        if isinstance(self.request.source, Program) or outcome is self.outcomes[0]:
            outcome.outlook = outlook.of(self.request, outcome.step, dump, log)
        if self.request.target.card:
            outcome.uncounted_bytes = sorts.uncounted_bytes(dump.module)

    def add_footprint(self, outcome: Outcome, footprint: Footprint) -> None:
        held = memory.from_footprint(outcome.step, footprint)
        self._add(outcome, held, sum(buffer.bytes for buffer in held), 0, "compiler")

    def add_totals(self, outcome: Outcome, device_bytes: int, host_bytes: int) -> None:
        self._add(outcome, [], device_bytes, host_bytes, "compiler", by_role={roles.UNATTRIBUTED: device_bytes})

    def add_arguments(self, outcome: Outcome, at_least: int = 0) -> None:
        """Count the arguments, for want of a dump. The compiler may have refused with a figure, `at_least`."""
        step = outcome.step
        held = memory.from_arguments(step)
        total = sum(buffer.bytes for buffer in held)
        if at_least > total:
            held.insert(
                0, memory.Held("the rest of what the compiler asked for", None, at_least - total, "temporaries")
            )
        on_host = sum(argument.least_bytes(step.devices) for argument in step.arguments if argument.on_host)
        self._add(outcome, held, max(total, at_least), on_host, "compiler_error" if at_least else "shapes")

    def _add(
        self,
        outcome: Outcome,
        held: list[memory.Held],
        total: int,
        on_host: int,
        origin: Literal["compiler", "shapes", "compiler_error"],
        **more: Any,
    ) -> None:
        outcome.findings = findings.find(held, outcome.step, total)
        outcome.memory = Memory(
            total_bytes=total,
            limit_bytes=self.limit.bytes,
            limit_origin=self.limit.origin,
            by_role=memory.by_role(held, total),
            buffers=memory.listed(held),
            origin=origin,
            host_bytes=on_host,
            host_total_bytes=on_host * min(self.request.target.host_devices, outcome.step.devices),
            host_limit_bytes=self.request.settings.host_memory_limit,
        ).model_copy(update=more)

    def report(self, ended_by: str | None = None) -> Report:
        """The answer as things stand. `ended_by` says why nothing more will come, if that was not our choice."""
        worst = max(
            self.outcomes, key=lambda o: (o.too_large, bool(o.failure), o.memory.total_bytes if o.memory else -1)
        )
        verdict, reason = self._decide(worst, ended_by)
        stage: Stage | None = None
        if worst.memory:
            finished = verdict in ("fits", "compiled") and all(outcome.compiled for outcome in self.outcomes)
            stage = "arguments" if worst.memory.origin == "shapes" else "full" if finished else "buffer_assignment"
        options, counted = self.lowered.options[worst.step.name], worst.executable_bytes if stage == "full" else None
        costed = worst if isinstance(self.request.source, Program) else self.outcomes[0]
        report = report_for(
            self.request,
            verdict=verdict,
            stage=stage,
            reason=reason,
            step=worst.step.name,
            steps={outcome.step.name: outcome.memory.total_bytes for outcome in self.outcomes if outcome.memory},
            memory=worst.memory and worst.memory.model_copy(update={"executable_bytes": counted}),
            findings=self._findings(worst),
            notes=self._notes(worst, stage, verdict),
            partition=costed.partition,
            **_of_options(options, self.request),
            **(costed.outlook or Outlook()).fields,
        )
        return report.model_copy(update={"advice": advice.next_steps(self.request, report)})

    def _decide(self, worst: Outcome, ended_by: str | None) -> tuple[Verdict, str | None]:
        if worst.too_large:
            if worst.exhausted("hbm"):
                return "does_not_fit", f"The compiler ran out of HBM: {gist(worst.failure or '')}"
            assert worst.memory
            if worst.memory.over_device_limit:
                return "does_not_fit", None
            return "does_not_fit", "What is offloaded is more than host_memory_limit."
        for outcome in self.outcomes:
            if doubt := outcome.failure or ended_by or self._doubt(outcome):
                named = len(self.outcomes) > 1 and doubt != ended_by
                return "no_answer", f"{outcome.step.name}: {gist(doubt)}" if named else gist(doubt)
        return ("compiled" if self.limit.bytes is None else "fits"), None

    def _doubt(self, outcome: Outcome) -> str | None:
        if outcome.memory is None or outcome.memory.origin != "compiler":
            return "The compiler wrote no memory report."
        total = outcome.memory.total_bytes
        if (outcome.executable_bytes or 0) > total * _AGREEMENT + 2**12:
            return f"The dump adds up to {total:,} bytes, but the executable counts {outcome.executable_bytes:,}."
        if self.limit.bytes and total + outcome.step.unused_bytes > self.limit.bytes:
            return (
                f"With its unused arguments, which take {format_bytes(outcome.step.unused_bytes)} if they are on the "
                "device, the step would not fit. Count them with jax.jit(..., keep_unused=True), or do not pass them."
            )
        if self.limit.bytes and total + outcome.uncounted_bytes > self.limit.bytes:
            return (
                f"A large sort may take {format_bytes(outcome.uncounted_bytes)} more on a real GPU than this "
                "compiler gave it, and that would not fit. For an H100, jax 0.12.1 and later count it."
            )
        return None

    def _findings(self, worst: Outcome) -> list[Finding]:
        found, target = [], self.request.target
        # The built-in model's `init` holds the same state, and would only repeat what is said of it.
        several = len(self.outcomes) > 1 and isinstance(self.request.source, Program)
        for outcome in sorted(self.outcomes, key=lambda outcome: outcome is not worst):
            prefix = f"{outcome.step.name}: " if several else ""
            if several or outcome is worst:
                found += [f.model_copy(update={"message": prefix + f.message}) for f in outcome.findings]
            found += [
                f.model_copy(update={"message": prefix + f.message}) for f in (outcome.outlook or Outlook()).findings
            ]
            found += [Finding(code=code, message=prefix + message) for code, message in outcome.remarks]
            if vmem := outcome.exhausted("vmem"):
                found.append(findings.vmem_overflow(vmem.used_bytes, vmem.limit_bytes))
        if worst.step.devices < target.devices:
            message = (
                f"{worst.step.name} runs on {worst.step.devices} of the {target.devices} devices. Shard it over all."
            )
            found.append(Finding(code="unused_devices", message=message))
        return found

    def _notes(self, worst: Outcome, stage: Stage | None, verdict: Verdict) -> list[str]:
        notes, card = [], self.request.target.card
        if not isinstance(self.request.source, Program):
            notes.append("This verdict is for podfit's model. MaxText's own program differs somewhat.")
        if stage == "arguments":
            notes.append("Lowered, not compiled: only the arguments are counted, so the step needs more.")
        elif stage == "buffer_assignment" and verdict in ("fits", "compiled"):
            notes.append(ENDED_EARLY)
        if self.request.target.iree:
            notes += [_IREE_ADDS_UP] * (stage != "arguments")
        elif card and self.limit.bytes:
            rest = format_bytes(card.memory_bytes - self.limit.bytes)
            notes.append(
                f"Not counted: NCCL's buffers and the CUDA context, which must fit in the card's other {rest}."
            )
        elif self.request.target.platform == "gpu":
            notes.append("Not counted: NCCL's buffers and the CUDA context, which lie outside JAX's allocator.")
        elif self.request.target.platform == "cpu" and any(argument.on_host for argument in worst.step.arguments):
            notes.append("A CPU has one memory, so arguments on the host are in the total.")
        notes += (worst.outlook or Outlook()).notes
        if worst.uncounted_bytes:
            notes.append(
                "A large sort is compiled without the radix sort that a real GPU may use, "
                f"which can understate memory by up to {format_bytes(worst.uncounted_bytes)}."
            )
        return notes


def unanswered(request: Request, reason: str) -> Report:
    """For a worker that did not get as far as lowering."""
    options = _of_options(request.flags | request.options, request)
    return report_for(request, verdict="no_answer", reason=gist(reason), **options)


def _of_options(options: Options, request: Request) -> dict[str, Any]:
    return {"options": Option.of(options), "unchecked_options": checking.unchecked(options, request.target)}


def report_for(request: Request, **fields: Any) -> Report:
    target, source = request.target, request.source
    if isinstance(source, Program):
        fields["program"] = source.label
    else:
        fields["maxtext_command"] = maxtext.explain_command(source, target)
        fields["model"] = ModelInfo(
            name=source.settings.model_name,
            parameters=weights.count(source.model),
            mesh={axis: size for axis, size in source.mesh.sizes.items() if size > 1},
            attention=source.attention,
            global_batch_size=source.microbatch * source.accumulation,
            sequence_length=source.settings.max_target_length,
        )
    described = TargetInfo(
        name=target.name,
        devices=target.devices,
        slices=target.slices,
        platform=target.compiler,
        device_kind=target.device_kind,
    )
    return Report(target=described, versions=versions.compiler_versions(target.compiler), **fields)


def gist(message: str) -> str:
    """A compiler's error opens with its point, and can go on for pages."""
    return message.strip().split("\n\n")[0][:1000].strip()
