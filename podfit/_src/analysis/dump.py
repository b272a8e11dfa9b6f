"""One module's files in an XLA dump, read only once they are whole."""

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from podfit._src.analysis import assignment, hlo
from podfit._src.analysis.assignment import Allocation, LiveRanges

HOST_SPACE = 5
# GPU: the default space, collectives' buffers, and two that temporaries are given.
DEVICE_SPACES = {"gpu": {0, 1, 2, 7}, "tpu": {0}, "cpu": {0}}
# TPU: VMEM, v4's CMEM and scalar memories, which the compiler itself keeps within bounds.
_ON_CHIP_SPACES = {"gpu": set(), "tpu": {1, 2, 3, 6}, "cpu": set()}

REPORT_SUFFIX = "-memory-usage-report.txt"
_SUFFIXES = (".txt", "-buffer-assignment.txt", "-buffer-assignment-values.txt", "-live-range.txt", REPORT_SUFFIX)


class UnreadableDump(Exception):
    """The dump is half written, cut off, or of a form that we do not know."""


@dataclasses.dataclass(frozen=True)
class Dump:
    module: hlo.Module
    allocations: list[Allocation]  # those in device memory
    live: LiveRanges
    device_bytes: int
    host_bytes: int


def find(folder: Path) -> Path | None:
    """The common start of the file names of the first module that was compiled into `folder`."""
    names = [path.name for path in folder.glob("module_*")]
    first = min((name.partition(".")[0] + "." for name in names), key=lambda n: (len(n), n), default="")
    for name in names:
        if name.startswith(first) and name.endswith("after_optimizations" + REPORT_SUFFIX):
            return folder / name.removesuffix(REPORT_SUFFIX)
    return None


def sizes(stem: Path) -> tuple[int, ...]:
    """Changes for as long as the compiler writes."""
    return tuple(path.stat().st_size if path.exists() else -1 for path in _paths(stem))


def read(stem: Path, platform: str) -> Dump:
    module, assigned, values, ranges, report = _paths(stem)
    assigned_text = _text(assigned)
    allocations = assignment.parse_allocations(assigned_text)
    # Newer XLA splits the file in three. The sum, which ends the list of allocations, opens the second part.
    total = assignment.parse_grand_total(assigned_text) or assignment.parse_grand_total(_text(values, 200))
    if total is None or total != sum(allocation.bytes for allocation in allocations):
        raise UnreadableDump(f"{assigned.name} is cut off: its allocations do not add up to its total")
    if not (live := assignment.parse_live_ranges(_text(ranges) or assigned_text)):
        raise UnreadableDump(f"{assigned.name} comes without whole live ranges")
    if not hlo.is_whole(module_text := _text(module)):
        raise UnreadableDump(f"{module.name} is missing or cut off")

    allocations = [allocation for allocation in allocations if not allocation.is_thread_local]
    by_space: dict[int, int] = collections.Counter()
    for allocation in allocations:
        by_space[allocation.color] += allocation.bytes
    # The two files should agree. The report has no mark at its end, so it can only raise a figure.
    for space, reported in assignment.parse_space_totals(_text(report)).items():
        by_space[space] = max(by_space[space], reported)
    in_device = [allocation for allocation in allocations if allocation.color in DEVICE_SPACES[platform]]
    return Dump(hlo.Module(module_text), in_device, live, *device_and_host_bytes(by_space, platform))


def device_and_host_bytes(by_space: Mapping[int, int], platform: str) -> tuple[int, int]:
    unknown = by_space.keys() - DEVICE_SPACES[platform] - _ON_CHIP_SPACES[platform] - {HOST_SPACE}
    if unknown:
        raise UnreadableDump(f"it uses memory space {min(unknown)}, which podfit does not know on {platform.upper()}")
    return sum(by_space.get(space, 0) for space in DEVICE_SPACES[platform]), by_space.get(HOST_SPACE, 0)


def _paths(stem: Path) -> list[Path]:
    return [stem.with_name(stem.name + suffix) for suffix in _SUFFIXES]


def _text(path: Path, most: int = -1) -> str:
    if not path.exists():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(most)
