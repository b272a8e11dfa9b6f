"""Follows one worker: its events, and its dumps as they appear."""

import dataclasses
import threading
import time
from collections.abc import Callable
from pathlib import Path

from podfit._src import options, versions
from podfit._src.analysis import dump, failures
from podfit._src.api import dumps, verdict
from podfit._src.api.child import Child
from podfit._src.api.request import Request
from podfit._src.errors import PodfitError
from podfit._src.files import write_output
from podfit._src.report import Partition, Report
from podfit._src.worker import protocol

_POLL_SECONDS = 0.02


class _Over(Exception):
    """The worker will say no more."""


class Watch:
    def __init__(
        self,
        request: Request,
        child: Child,
        timeout_seconds: float,
        progress: Callable[[str], None],
        cancelled: threading.Event | None,
    ) -> None:
        self._request, self._child, self._progress, self._cancelled = request, child, progress, cancelled
        self._timeout_seconds, self._deadline = timeout_seconds, time.monotonic() + timeout_seconds
        self._saved: dict[int, protocol.Saved] = {}
        self.printed = ""
        self._stage = "starting"
        self._evidence: verdict.Evidence | None = None
        self._ended_by: str | None = None
        self._sizes_seen: dict[int, tuple[int, ...]] = {}
        self._sizes_tried: dict[int, tuple[int, ...]] = {}

    @property
    def saved(self) -> list[protocol.Saved]:
        """Each executable, with the partition settings that its compile received."""
        outcomes = self._evidence.outcomes if self._evidence else []
        return [
            dataclasses.replace(it, step=it.step.model_copy(update={"partition": outcomes[index].partition}))
            for index, it in sorted(self._saved.items())
        ]

    def until_lowered(self) -> protocol.Lowered | None:
        self._wait(lambda: self._evidence is not None)
        return self._evidence.lowered if self._evidence else None

    def until_buffers_are_assigned(self) -> Report:
        """Says "fits" on the strength of the buffer assignment alone."""
        target = self._request.target
        missing = None if target.attached else versions.missing_compiler(target.compiler)
        if self._evidence is None:
            return verdict.unanswered(self._request, f"{missing or ''} {self._ended_by}")
        outcomes = self._evidence.outcomes
        if missing:
            for outcome in outcomes:
                self._evidence.add_arguments(outcome)
            return self._evidence.report(missing)
        self._enter("assigning buffers")
        self._wait(lambda: all(outcome.memory or outcome.failure for outcome in outcomes))
        return self._evidence.report(self._ended_by)

    def until_compiled(self) -> Report:
        assert self._evidence
        outcomes = self._evidence.outcomes
        self._enter("generating code")
        self._wait(
            lambda: all(outcome.compiled for outcome in outcomes) or any(outcome.failure for outcome in outcomes)
        )
        return self._evidence.report(self._ended_by)

    def hand_over_dumps(self) -> list[str]:
        """The compiler dumps to our folder, where nothing else is, so give the user theirs. Says where they went."""
        for index, in_force in enumerate(self._evidence.lowered.options.values() if self._evidence else ()):
            theirs, ours = options.dump_folder(in_force), protocol.dump_folder(self._child.folder, index)
            for file in filter(Path.is_file, ours.rglob("*") if theirs else ()):
                write_output(f"{theirs}/{file.relative_to(ours)}", file.read_bytes())
        folder, settings = self._child.folder, self._request.settings
        hlo, jaxprs = sorted(folder.glob("dump-*/*")), sorted(protocol.jaxpr_folder(folder).glob("*"))
        return [*dumps.deliver_hlo(settings, hlo), *dumps.deliver_jaxprs(settings, jaxprs)]

    def _enter(self, stage: str) -> None:
        self._stage = stage
        self._progress(stage)

    def _wait(self, done: Callable[[], bool]) -> None:
        try:
            while not done() and not self._ended_by:
                self._take(self._next_event())
                self._read_dumps()
        except _Over as over:
            self._read_dumps(last_chance=True)
            self._ended_by = str(over)

    def _next_event(self) -> protocol.Event | None:
        if self._cancelled and self._cancelled.is_set():
            raise _Over("It was cancelled.")
        if time.monotonic() > self._deadline:
            cause = failures.cause(self._child.log())
            raise _Over(
                f"Timed out after {self._timeout_seconds:g} s while {self._stage}; --timeout sets the limit."
                + (f" The log ends: {cause}" if cause else "")
            )
        try:
            return self._child.next_event(_POLL_SECONDS)
        except EOFError:
            obituary = self._child.obituary()
            self._refuse_flags(self._child.log())  # XLA ends the process over a flag that it does not know
            raise _Over(obituary) from None

    def _take(self, event: protocol.Event | None) -> None:
        match event:
            case protocol.Progress(stage):
                self._enter(stage)
            case protocol.Lowered():
                self._evidence = verdict.Evidence(self._request, event)
            case protocol.Refused(faults):
                raise PodfitError(*faults)
            case protocol.Partitioned(index, settings) if self._evidence:
                self._evidence.outcomes[index].partition = Partition(**settings)
            case protocol.Scheduled(index, footprint) if self._evidence:
                self._evidence.add_footprint(self._evidence.outcomes[index], footprint)
            case protocol.Compiled(index, executable_bytes, recompiles, saved, printed) if self._evidence:
                self.printed += printed
                outcome = self._evidence.outcomes[index]
                outcome.compiled, outcome.executable_bytes, outcome.recompiles = True, executable_bytes, recompiles
                if saved:
                    self._saved[index] = saved
            case protocol.Failed(message, index):
                self._refuse_flags(message)
                if index is None or self._evidence is None:
                    raise _Over(message)
                self._evidence.outcomes[index].failure = message

    def _read_dumps(self, *, last_chance: bool = False) -> None:
        if self._evidence is None or self._request.target.iree:
            return
        for index, outcome in enumerate(self._evidence.outcomes):
            if outcome.memory or not (outcome.partition or outcome.compiled or outcome.failure or last_chance):
                continue
            written = outcome.compiled or outcome.failure is not None
            stem = dump.find(protocol.dump_folder(self._child.folder, index))
            problem = "it wrote no memory report"
            if stem and (written or last_chance or self._has_settled(index, stem)):
                try:
                    self._evidence.add_dump(outcome, dump.read(stem, self._request.target.platform), self._child.log())
                    continue
                except dump.UnreadableDump as error:
                    problem = str(error)
            if exhausted := outcome.exhausted("hbm"):
                self._evidence.add_arguments(outcome, exhausted.used_bytes)
            elif written and not outcome.failure:
                outcome.failure = f"The compiler's dump cannot be read: {problem}."

    def _has_settled(self, index: int, stem: Path) -> bool:
        """Whether the files stopped growing at sizes that we have not tried to read."""
        sizes, before = dump.sizes(stem), self._sizes_seen.get(index)
        self._sizes_seen[index] = sizes
        if sizes != before or sizes == self._sizes_tried.get(index):
            return False
        self._sizes_tried[index] = sizes
        return True

    def _refuse_flags(self, text: str) -> None:
        request = self._request
        compiler = request.target.platform  # also under IREE, only XLA's messages are read here
        if faults := failures.refused_flags(text, compiler, request.flags | request.options):
            raise PodfitError(*faults)
