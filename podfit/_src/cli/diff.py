"""`podfit diff`."""

from typing import Annotated

import typer

from podfit._src.cli import json_output
from podfit._src.errors import PodfitError


def diff(
    before: Annotated[
        str, typer.Argument(metavar="A", help="A JSON report, an artifact, or a sharding dump (ours or MaxText's).")
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="The newer one.")],
    tolerance: Annotated[
        str | None,
        typer.Option(
            metavar="2%|500MiB",
            help="Exit 1 if memory, or for a share also time, grows by more. The default is 2% for reports, "
            "and no change at all for sharding dumps.",
        ),
    ] = None,
    markdown: Annotated[
        str | None, typer.Option(metavar="PATH", help="Write the result for a pull request; - is standard output.")
    ] = None,
    json: json_output.JsonPath = None,
) -> None:
    """Show what changed between two reports or artifacts, or two sharding dumps."""
    from podfit._src.api import diff as api
    from podfit._src.api import gate
    from podfit._src.render import differences, live

    if json is not None and json == markdown:
        raise PodfitError(f"--json and --markdown both write to {json}. Give each its own.")
    for place in (before, after):
        json_output.refuse_overwriting(json, place)
        json_output.refuse_overwriting(markdown, place)
    result = api.compare(before, after, None if tolerance is None else gate.Margin.parse("--tolerance", tolerance))
    if "-" not in (json, markdown):
        live.show_unfolded(live.console(), differences.terminal(result))
    json_output.write_text(markdown, differences.markdown(result))
    json_output.write(json, result.as_json())
    raise typer.Exit(gate.YES if result.passes else gate.NO)
