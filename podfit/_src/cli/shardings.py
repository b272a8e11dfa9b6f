"""`podfit shardings`."""

from typing import Annotated

import typer

from podfit._src.cli import json_output, question
from podfit._src.errors import Faults


def shardings(
    context: typer.Context,
    words: question.Words = None,
    model: question.Model = None,
    target: question.Target = None,
    program: question.ProgramPlace = None,
    options: question.OptionWords = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="DIR", help="Write a dump, in MaxText's form, to this folder."),
    ] = None,
    baselines: Annotated[
        str | None, typer.Option(metavar="ROOT", help="Write it to ROOT/MODEL/TARGET/slice_N/rule_NAME[_overrides].")
    ] = None,
    timeout: question.Timeout = None,
    json: json_output.JsonPath = None,
    verbose: question.Verbose = False,
) -> None:
    """Show how every array is split. Needs no compiler.

    \b
    podfit shardings -m deepseek2-16b -t v6e-16 ici_expert_parallelism=4
    podfit shardings --program step.py:build -t h100-8 -o baseline
    """
    from podfit._src.api import answer
    from podfit._src.api import shardings as api
    from podfit._src.render.live import Display
    from podfit._src.render.terminal import plain

    faults = Faults()
    seconds = question.timeout_seconds(timeout, faults)
    faults += [f"{flag} needs a folder." for flag, value in (("-o", output), ("--baselines", baselines)) if value == ""]
    request = question.request(words, model, target, program, options, context.obj or (), faults)
    folders = [output] if output else []
    if baselines:
        folders.append(api.baseline_folder(baselines, request, question.overrides(words)))

    display = Display(show_report=json != "-", verbose=verbose)
    display.notices(request.notices)
    with display:
        found = api.inventory(request, answer.Manner(timeout_seconds=seconds, observer=display))
    if json != "-":
        display.shardings(found)
    for folder in folders:
        api.save(found, folder)
        display.say(plain(f"Wrote {folder}"))
    json_output.write(json, api.as_json(request, found))
