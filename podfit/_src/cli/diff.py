"""`podfit diff`."""

from typing import Annotated

import typer

from podfit._src.cli import json_output


def diff(
    before: Annotated[str, typer.Argument(metavar="A", help="A sharding dump, ours or MaxText's.")],
    after: Annotated[str, typer.Argument(metavar="B", help="Another of the same kind.")],
    tolerance: Annotated[
        str | None, typer.Option(metavar="2%|500MiB", help="Exit 1 only if a device's memory grows by more than this.")
    ] = None,
    json: json_output.JsonPath = None,
) -> None:
    """Show what changed between two sharding dumps."""
    from podfit._src.api import diff as api
    from podfit._src.api import gate
    from podfit._src.render import live, shardings

    for place in (before, after):
        json_output.refuse_overwriting(json, place)
    result = api.compare(before, after, None if tolerance is None else gate.Margin.parse("--tolerance", tolerance))
    if json != "-":
        live.show_unfolded(live.console(), shardings.difference(result.difference))
    json_output.write(json, result.as_json())
    raise typer.Exit(gate.YES if result.passes else gate.NO)
