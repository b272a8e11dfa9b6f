"""Shows a check as it goes: the stage on standard error, the report on standard output."""

import re
import time
from types import TracebackType
from typing import Self

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from podfit._src.api.answer import Observer
from podfit._src.render import terminal
from podfit._src.report import Report

_WIDTH_OF_A_FILE = 120


def console(*, stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, highlight=False)
    if not screen.is_terminal:
        screen.width = max(screen.width, _WIDTH_OF_A_FILE)
    return screen


def show(screen: Console, content: RenderableType) -> None:
    """Print without the spaces that tables pad their lines with, which would end up in logs and pastes."""
    with screen.capture() as captured:
        screen.print(content)
    print(re.sub(r"(?m) +$", "", captured.get()), end="", file=screen.file, flush=True)


class Display(Observer):
    def __init__(self, *, show_report: bool, verbose: bool) -> None:
        self._out, self._err = console(), console(stderr=True)
        self._out.quiet, self._verbose = not show_report, verbose
        self._started, self._stage, self._shown = time.monotonic(), "starting", False
        self._spinner = Spinner("dots")
        self._live = Live(get_renderable=self._progress, console=self._err, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._err.is_terminal:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._live.stop()

    def _progress(self) -> Spinner:
        self._spinner.update(text=Text(f"{self._stage}  {time.monotonic() - self._started:.0f} s", "dim"))
        return self._spinner

    def stage(self, name: str) -> None:
        self._stage = name
        if not self._err.is_terminal:
            self._err.print(Text(f"[{time.monotonic() - self._started:5.1f} s] {name}"))

    def within_limit(self, report: Report) -> None:
        self._live.stop()
        show(self._out, terminal.screen(report, pending=True))
        self._out.print()
        self._shown = True
        self.__enter__()

    def log(self, text: str) -> None:
        if self._verbose and text:
            self._err.print(terminal.plain(text.rstrip()), soft_wrap=True)

    def notices(self, notices: list[str]) -> None:
        for notice in notices:
            self._err.print(Text.assemble(("notice: ", "yellow"), terminal.plain(notice)), soft_wrap=True)

    def result(self, report: Report, objections: list[str]) -> None:
        if self._shown and report.stage == "full":
            self._out.print(terminal.headline(report).append("; compiled, not run"), soft_wrap=True)
        else:
            show(self._out, terminal.screen(report))
        for objection in objections:
            (self._err if self._out.quiet else self._out).print(terminal.plain(objection, "bold red"), soft_wrap=True)
