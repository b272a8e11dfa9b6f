"""One compile of a search, wherever it runs."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

from podfit._src.api import answer, request, verdict
from podfit._src.errors import PodfitError
from podfit._src.options import Options
from podfit._src.program import Program
from podfit._src.report import Report
from podfit._src.settings.sources import Given

Outcome = Report | PodfitError  # an error says that the settings are not valid


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    given: Given
    program: Program | None
    options: Options
    target: str
    chosen: Mapping[str, Any]  # by the search
    early: bool = True

    @property
    def key(self) -> str:
        return repr((self.target, sorted(self.chosen.items()), self.early))

    def request(self) -> request.Request:
        command = {**self.given.command, **self.chosen, "compile_topology": self.target}
        return request.prepare(Given(self.given.file, command), self.program, self.options, from_text=True)

    def unanswered(self, reason: str) -> Outcome:
        try:
            return verdict.unanswered(self.request(), reason)
        except PodfitError as error:
            return error

    def run(self, cancelled: threading.Event | None = None) -> Outcome:
        try:
            return answer.answer(self.request(), answer.Manner(early=self.early, cancelled=cancelled))
        except PodfitError as error:
            return error
