"""`podfit options`: the options of a target's compiler, as plain rows."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from podfit._src import versions
from podfit._src.api import check, request
from podfit._src.errors import PodfitError, did_you_mean
from podfit._src.flags import checking, of_xla
from podfit._src.flags.known import Known
from podfit._src.report import SCHEMA_VERSION
from podfit._src.targets import names
from podfit._src.targets.target import Target


class Listing(NamedTuple):
    target: str
    versions: dict[str, str]
    options: list[Known]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        rows = [
            {"name": it.name, "type": it.kind, "choices": it.choices, "list": it.several, "about": it.description}
            for it in self.options
        ]
        return {"schema_version": SCHEMA_VERSION, **self._asdict(), "options": rows}


def find(word: str, target_name: str | None) -> Listing:
    if target_name is None:
        raise PodfitError("No target. Each compiler has its own options: give one with -t, such as -t h100-8.")
    name = target_name.strip().lower()
    target = request.attached() if name == "local" else names.resolve((names.of_family(name) or [name])[0])
    known, notes = checking.listed(target.compiler), []
    if target.compiler == "tpu" and versions.missing_compiler("tpu"):
        notes.append("libtpu is not installed, so its own options are not listed. They are recorded, unchecked.")
    elif target.compiler == "tpu":
        known = _of_libtpu(target) | known
    wanted = _plain(word)
    rows = [it for _, it in sorted(known.items()) if wanted in _plain(f"{it.name} {it.description}")]
    if not rows:
        notes.append(f"No option has {word[:80]!r} in it.{did_you_mean(word, known)}")
    return Listing(name, versions.compiler_versions(target.compiler), rows, notes)


def _plain(text: str) -> str:
    return text.strip().lower().replace("-", "_").strip("_")


def _of_libtpu(target: Target) -> dict[str, Known]:
    """libtpu lists them only in a dump."""

    def build(devices: Any) -> Any:
        import importlib

        return importlib.import_module("jax").jit(lambda x: x + 1).trace(1.0)

    with tempfile.TemporaryDirectory(prefix="podfit-") as folder:
        check.check(build, target.name, options={"xla_dump_to": folder})
        return of_xla.in_flagfile("\n".join(file.read_text() for file in Path(folder).glob("*flagfile")))
