"""The names that exist, as plain rows."""

from typing import Any

from podfit._src.settings import weights
from podfit._src.settings.architecture import Architecture
from podfit._src.settings.models import ALIASES, MODELS
from podfit._src.settings.schema import Settings
from podfit._src.targets import names


def targets() -> list[dict[str, Any]]:
    return [family._asdict() for family in names.families()]


def models() -> list[dict[str, Any]]:
    rows = []
    for name, record in MODELS.items():
        model = Architecture.of(Settings(**record.settings), record.traits)
        sizes = {"parameters": weights.count(model)}
        sizes |= {key: getattr(model, key) for key in ("layers", "width", "heads", "kv_heads", "vocabulary", "experts")}
        rows.append({"name": name, **sizes, "aliases": [alias for alias, known in ALIASES.items() if known == name]})
    return rows
