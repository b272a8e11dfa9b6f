"""What another tool's log says of running out of memory."""

import re
from typing import NamedTuple

from podfit._src.analysis import failures, roles, shapes
from podfit._src.analysis.memory import Held
from podfit._src.targets.target import Platform

_SIZE = r"(\d+(?:\.\d+)?) ?([KMGT]?)i?(?:B|bytes)?"
_AT_RUN_TIME = re.compile(
    rf"RESOURCE_EXHAUSTED.*?(?:to (?:allocate|reserve)(?: request for)?|memory allocating) {_SIZE}"
)
_ALLOCATION = re.compile(rf"^\s*\d+\. Size: {_SIZE}\n(.*?)^\s*={{5,}}", re.DOTALL | re.MULTILINE)


class Exhaustion(NamedTuple):
    message: str
    space: str  # "hbm" or "vmem"
    platform: Platform
    needed_bytes: int  # at least
    limit_bytes: int | None
    largest: list[Held]


def read(log: str) -> Exhaustion | None:
    if found := failures.exhausted(log):
        start = re.search(r"RESOURCE_EXHAUSTED|Ran out of memory|Allocation \(size", log)
        largest = [] if found.space == "vmem" else [_held(*row) for row in _ALLOCATION.findall(log)]
        return Exhaustion(log[start.start() if start else 0 :], found.space, "tpu", *found[1:], largest)
    if (failed := _AT_RUN_TIME.search(log)) and not re.search(r"\bhost\b|pinned", failed[0], re.IGNORECASE):
        line = log[failed.start() :].partition("\n")[0]
        platform: Platform = "tpu" if "ttempting" in failed[0] else "cpu" if "allocating" in failed[0] else "gpu"
        return Exhaustion(line, "hbm", platform, failures.size(failed[1], failed[2]), None, [])
    return None


def _held(number: str, unit: str, details: str) -> Held:
    def field(pattern: str) -> str:
        match = re.search(pattern, details)
        return match[1] if match else ""

    name = field(r'op_name="([^"]*)"') or field(r"XLA label: %?([\w.\-]+)") or "unnamed"
    file, line = field(r'source_file="([^"]*)"'), field(r"source_line=(\d+)")
    shape = shapes.parse(field(r"Shape: (\S+)"))
    return Held(name, shape, failures.size(number, unit), roles.TEMPORARIES, f"{file}:{line}" if file else None)
