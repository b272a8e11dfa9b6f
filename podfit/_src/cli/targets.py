"""`podfit targets`."""

from podfit._src.cli import json_output


def targets(json: json_output.JsonPath = None) -> None:
    """List the hardware that -t can name."""
    from podfit._src.api import catalog
    from podfit._src.render import listing, live
    from podfit._src.report import SCHEMA_VERSION

    rows = catalog.targets()
    if json != "-":
        live.show(live.console(), listing.targets(rows))
    json_output.write(json, {"schema_version": SCHEMA_VERSION, "targets": rows})
