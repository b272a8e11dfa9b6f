"""`podfit options`."""

from typing import Annotated

import typer

from podfit._src.cli import json_output, question


def options(
    word: Annotated[str, typer.Argument(metavar="[WORD]", help="List only those with this in them.")] = "",
    target: question.Target = None,
    json: json_output.JsonPath = None,
) -> None:
    """List the options that -O can name, from the installed compiler.

    \b
    podfit options combine -t h100-8
    podfit options statistics -t iree-cpu
    """
    from podfit._src.api import option_list
    from podfit._src.render import listing, live

    found = option_list.find(word, target)
    if json != "-":
        live.show_unfolded(live.console(), listing.options(found))
    json_output.write(json, found.as_json())
