"""The one path from a request to its report: cache, worker, verdict."""

import dataclasses
import sys
import threading
from typing import Any

from podfit._src import options as options_lib
from podfit._src.api import cache, child, labels
from podfit._src.api.request import Request
from podfit._src.api.watch import Watch
from podfit._src.options import Options
from podfit._src.program import Program
from podfit._src.report import Report
from podfit._src.worker import protocol

DEFAULT_TIMEOUT_SECONDS = 1800.0
_PLAN = "podfit plan"

# JAX settings that choose the caller's own devices and caches. The rest change how a function traces.
_CALLERS_OWN = ("platform", "backend", "device", "cache", "cpu_", "pjrt", "mock", "logging", "log_")


class Observer:
    """Told of a check's progress. This one ignores it."""

    def stage(self, name: str) -> None:
        pass

    def within_limit(self, report: Report) -> None:
        """Buffers are assigned and fit. The compile goes on, and may yet fail."""

    def notices(self, notices: list[str]) -> None:
        pass

    def log(self, text: str) -> None:
        pass

    def printed(self, text: str) -> None:
        """What an option has asked IREE to show."""
        sys.stderr.write(text)


@dataclasses.dataclass(frozen=True)
class Manner:
    early: bool = False
    use_cache: bool = True
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    observer: Observer = dataclasses.field(default_factory=Observer)
    cancelled: threading.Event | None = None


def answer(request: Request, manner: Manner) -> Report:
    key = _key_without_tracing(request, manner)
    cached = cache.load(key, early=manner.early) if key else None
    return _finished(request, cached or _compile(request, job(request), manner, key)[0])


def remembered(request: Request, *, early: bool) -> Report | None:
    """The result cache alone, which without tracing can answer only for a built-in model."""
    key = _key_without_tracing(request, Manner())
    report = cache.load(key, early=early) if key else None
    return report and _finished(request, report)


def remember(request: Request, report: Report) -> None:
    """Keep what another machine, with the same compiler, has answered."""
    if key := _key_without_tracing(request, Manner()):
        cache.store(key, report.model_copy(update={"cached": False}))


def _key_without_tracing(request: Request, manner: Manner) -> str | None:
    """A user's program can depend on anything, so it is traced first."""
    return None if isinstance(request.source, Program) else _key(request, manner, request.flags | request.options)


def compile_and_keep(request: Request, manner: Manner) -> tuple[Report, list[protocol.Saved]]:
    """A full check that also returns the executables."""
    manner = dataclasses.replace(manner, early=False, use_cache=False)
    report, saved = _compile(request, dataclasses.replace(job(request), save=True), manner, None)
    return _finished(request, report), saved


def _compile(
    request: Request, job: protocol.Job, manner: Manner, key: str | None
) -> tuple[Report, list[protocol.Saved]]:
    with child.spawn(job) as worker:
        watch = Watch(request, worker, manner.timeout_seconds, manner.observer.stage, manner.cancelled)
        try:
            lowered = watch.until_lowered()
            if lowered and isinstance(request.source, Program):
                in_force = {name: value for options in lowered.options.values() for name, value in options.items()}
                key = _key(request, manner, in_force, lowered)
                if key and (cached := cache.load(key, early=manner.early)):
                    return cached, []
            report = watch.until_buffers_are_assigned()
            if report.verdict in ("fits", "compiled") and not manner.early:
                manner.observer.within_limit(_finished(request, report))
                report = watch.until_compiled()
        finally:
            worker.stop()
            manner.observer.log(worker.log())
        manner.observer.printed(watch.printed)
        manner.observer.notices(watch.hand_over_dumps())
    if key:
        cache.store(key, report)
    return report, watch.saved


def _key(request: Request, manner: Manner, options: Options, lowered: protocol.Lowered | None = None) -> str | None:
    wants_dump = options_lib.asks_for_output(options) or request.settings.dump_hlo or request.settings.dump_jaxpr
    if not manner.use_cache or wants_dump:  # a cached answer would write no dump
        return None
    source = request.source.label if isinstance(request.source, Program) else request.source
    return cache.key(request.target, options, source, request.settings, lowered)


def job(request: Request) -> protocol.Job:
    plain = protocol.Job(request.source, request.target, request.options, dump_jaxpr=request.settings.dump_jaxpr)
    if not isinstance(request.source, Program) or request.source.file:
        return plain
    jax: Any = sys.modules.get("jax")
    settings = {
        name: value
        for name, value in (jax.config.values if jax and request.source.pickled else {}).items()
        if type(value) in (bool, int, float, str) and not any(word in name for word in _CALLERS_OWN)
    }
    return dataclasses.replace(plain, import_path=tuple(sys.path), jax_settings=settings)


def _finished(request: Request, report: Report) -> Report:
    advice = report.advice
    if report.verdict == "does_not_fit" and not request.target.iree and not any(_PLAN in step for step in advice):
        how = (
            "--vary finds the largest value that fits"
            if isinstance(request.source, Program)
            else "searches batch, remat and mesh"
        )
        advice = [*advice, f"{_PLAN} {how}."]
    return labels.with_variable_names(report).model_copy(update={"notices": request.notices, "advice": advice})
