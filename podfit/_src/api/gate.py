"""What a caller asks of a report beyond "fits": headroom, and findings that must not appear."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterable

from pydantic import ByteSize, TypeAdapter

from podfit._src.api.request import Request
from podfit._src.errors import Faults, PodfitError, did_you_mean
from podfit._src.report import FINDING_CODES, Report
from podfit._src.sizes import format_bytes
from podfit._src.targets import limits

YES, NO, WRONG_INPUT, NO_ANSWER = range(4)


@dataclasses.dataclass(frozen=True)
class Margin:
    """A share of something, or a size."""

    share: float = 0
    bytes: int = 0

    @classmethod
    def parse(cls, flag: str, text: str, below_percent: float = math.inf) -> "Margin":
        text = text.strip()
        with contextlib.suppress(ValueError):
            if text.endswith("%") and 0 <= float(text[:-1]) < below_percent:
                return cls(share=float(text[:-1]) / 100)
            if text == "0" or re.search("[a-zA-Z]$", text):  # a bare 5 could mean 5% or 5 GiB
                return cls(bytes=TypeAdapter(ByteSize).validate_python(text))
        share = "a share" if below_percent == math.inf else f"a share of the limit below {below_percent:g}%"
        raise PodfitError(f"{flag} {text}: give {share}, such as 5%, or a size, such as 2GiB.")

    def of(self, whole_bytes: int) -> float:
        return self.share * whole_bytes + self.bytes


@dataclasses.dataclass(frozen=True)
class Gate:
    headroom: Margin = Margin()
    fail_on: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, headroom: str | None, fail_on: Iterable[str], faults: Faults) -> "Gate":
        codes = frozenset(code.strip() for words in fail_on for code in words.split(","))
        for code in sorted(codes - set(FINDING_CODES)):
            hint = did_you_mean(code, FINDING_CODES) or f" The codes are {', '.join(FINDING_CODES)}."
            faults.append(f"--fail-on {code}: podfit looks for no such finding.{hint}")
        margin = Margin()
        with faults.gathering():
            margin = Margin.parse("--headroom", headroom or "0", below_percent=100)
        return cls(margin, codes)

    def check_against(self, request: Request) -> None:
        limit = limits.device_limit(request.target, os.environ, request.settings.memory_limit)
        if limit.bytes is None and self.headroom != Margin():
            raise PodfitError(f"--headroom needs a limit, and {request.target.name} has none. Set memory_limit=.")

    def objections(self, report: Report) -> list[str]:
        found = [
            f"--fail-on {finding.code}: it was found." for finding in report.findings if finding.code in self.fail_on
        ]
        if report.fits and report.memory and (limit := report.memory.limit_bytes):
            spare, wanted = limit - report.memory.total_bytes, self.headroom.of(limit)
            if spare < wanted:
                found.append(f"Too little headroom: {format_bytes(spare)} are free, not {format_bytes(wanted)}.")
        return found

    def status(self, report: Report) -> int:
        if report.verdict == "no_answer":
            return NO_ANSWER
        return NO if report.verdict == "does_not_fit" or self.objections(report) else YES
