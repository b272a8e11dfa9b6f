"""`podfit models`."""

from podfit._src.cli import json_output


def models(json: json_output.JsonPath = None) -> None:
    """List the built-in models that -m can name."""
    from podfit._src.api import catalog
    from podfit._src.render import listing, live
    from podfit._src.report import SCHEMA_VERSION

    rows = catalog.models()
    if json != "-":
        live.show(live.console(), listing.models(rows))
    json_output.write(json, {"schema_version": SCHEMA_VERSION, "models": rows})
