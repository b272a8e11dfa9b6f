"""`podfit explain -- COMMAND`: runs another tool with dumping on, and ends it at its train step's memory report."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podfit._src import options
from podfit._src.analysis import dump, failures, modules
from podfit._src.analysis.modules import Dumped
from podfit._src.api import child, explain
from podfit._src.api.answer import Manner
from podfit._src.api.explain import Question
from podfit._src.errors import PodfitError
from podfit._src.report import Report

_POLL_SECONDS = 0.1
# A backward pass under another name counts once the command has compiled nothing else for this long.
_PATIENCE_SECONDS = 20
_UNSEEN = "The command was ended here. A later compile, such as one for a larger batch, was not seen."


def run(question: Question, command: Sequence[str], manner: Manner) -> Report:
    if not shutil.which(command[0]):
        raise PodfitError(f"{command[0][:200]}: no such command.")
    with child.scratch() as scratch:
        dumps = scratch.folder / "dump"
        process = scratch.start(command, _environment(question, dumps))
        manner.observer.stage("running the command")
        try:
            return _watch(question, process, dumps, manner.timeout_seconds)
        finally:
            process.stop()
            manner.observer.log(process.log())


def _environment(question: Question, dumps: Path) -> dict[str, str]:
    theirs = _as_flags({name: choice.value for name, choice in options.from_environment(os.environ, "").items()})
    ours = _as_flags({name: value for name, value in options.dump_options(dumps).items() if "xla_dump_" in name})
    orders: dict[str, Any] = {"flags": ours}
    if (target := question.target) and target.card:
        where = {"dumps": str(dumps), "notes_name": explain.NOTES_NAME}
        orders["guest"] = {"target_name": target.name, "slices": target.slices, **where}
    startup = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        "XLA_FLAGS": f"{theirs} {ours}".strip(),
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # a hit would write no dump
        "PYTHONPATH": os.pathsep.join(filter(None, startup)),
        "PODFIT_EXPLAIN": json.dumps(orders),
    }


def _as_flags(values: dict[str, options.OptionValue]) -> str:
    """XLA takes quotes only around a whole value, and tools that read the flags may take none."""
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
    texts = {name: text if re.search(r"[\s\\']", text) else text.strip('"') for name, text in texts.items()}
    return " ".join(f"--{name}={text}" for name, text in texts.items())


def _watch(question: Question, process: child.Process, dumps: Path, timeout_seconds: float) -> Report:
    began = changed = time.monotonic()
    known: dict[Dumped, Dumped] = {}  # each remembers what was read of it
    sizes: tuple[int, ...] = ()
    tried = None
    while (status := process.status()) is None and time.monotonic() - began < timeout_seconds:
        time.sleep(_POLL_SECONDS)
        for module in modules.under(dumps):
            if module.middle and module not in known:
                known[module], changed = module, time.monotonic()
        patient = time.monotonic() - changed > _PATIENCE_SECONDS
        if not (wanted := [module for module in known.values() if _is_wanted(question, module, patient)]):
            continue
        step = modules.train_step(wanted)
        before, sizes = sizes, dump.sizes(step.stem)
        if sizes == before and sizes != tried:
            tried = sizes
            with contextlib.suppress(dump.UnreadableDump):
                report = explain.read_module(question, step, among=list(known), log=process.log())
                return report.model_copy(update={"notes": [*report.notes, _UNSEEN]})
    process.stop()
    ending = f"ended with status {status}" if status is not None else f"was still running after {timeout_seconds:g} s"
    return _afterwards(question, modules.under(dumps), process.log(), None if status == 0 else ending)


def _is_wanted(question: Question, module: Dumped, patient: bool) -> bool:
    if question.module:
        return module.is_called(question.module)
    return module.is_surely_training or (patient and module.has_backward_pass)


def _afterwards(question: Question, found: list[Dumped], log: str, failure: str | None) -> Report:
    """A command that failed may never have reached its step, so no other module stands in for that."""
    wanted = [module for module in found if _is_wanted(question, module, patient=failure is None)]
    if wanted or (found and failure is None):
        step = modules.train_step(wanted) if wanted else explain.choose(question, found)
        report = explain.of_module(question, step, among=found, log=log)
        return (report.verdict == "no_answer" and explain.of_log(question, log)) or report
    reason = f"The command {failure or 'ended'} and had compiled no {question.module or 'train step'}"
    if question.target and question.target.card:
        reason += f" for {question.target.name}. With -t it must be Python, and can compute nothing on the target"
    cause = failures.raised(log) or failures.cause(log)
    return explain.of_log(question, log) or explain.unanswered(
        question, f"{reason}.{f' Its output ends: {cause}' * bool(cause)}"
    )
