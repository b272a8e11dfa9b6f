"""The `--html` flag."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from podfit._src.render.live import Display
    from podfit._src.report import Report

HtmlPath = Annotated[
    str | None, typer.Option("--html", metavar="PATH", help="Write the report as one page that works offline.")
]


def write(destination: str | None, report: "Report", display: "Display") -> None:
    if destination is None:
        return
    from podfit._src.files import write_output
    from podfit._src.render import page
    from podfit._src.render.terminal import plain
    from podfit._src.settings.keys import without_secrets

    text = page.of(report, without_secrets(["podfit", *sys.argv[1:]]))
    write_output(destination, text.encode(errors="replace"))
    display.say(plain(f"Wrote {destination}"))
