"""Delivers HLO and jaxpr dumps, as MaxText's `dump_*` keys ask."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from podfit._src.errors import PodfitError
from podfit._src.files import write_output
from podfit._src.settings.schema import CompileSettings, Settings


def deliver_hlo(settings: CompileSettings, files: Iterable[Path], process: int | None = None) -> list[str]:
    """Returns a line that says where they are. `process` is given when there are several."""
    if not settings.dump_hlo:
        return []
    kept = [file for file in files if settings.dump_hlo_local_module_name in file.name]
    remote = _remote(settings, settings.dump_hlo_gcs_dir, "xla_dump")
    if process is not None:
        remote = remote and (f"{remote}/host_{process}" if settings.dump_hlo_upload_all else "" if process else remote)
    local, delete = settings.dump_hlo_local_dir, settings.dump_hlo_delete_local_after
    return [_deliver("HLO", kept, local, remote, settings.dump_hlo_module_name, delete=delete)]


def deliver_jaxprs(settings: CompileSettings, files: Iterable[Path]) -> list[str]:
    if not settings.dump_jaxpr:
        return []
    remote = _remote(settings, settings.dump_jaxpr_gcs_dir, "jaxpr_dump")
    local, delete = settings.dump_jaxpr_local_dir, settings.dump_jaxpr_delete_local_after
    return [_deliver("jaxpr", files, local, remote, "", delete=delete)]


def _remote(settings: CompileSettings, given: str, name: str) -> str:
    if not given and isinstance(settings, Settings) and settings.base_output_directory:
        return f"{settings.run_directory}/{name}"
    return given.rstrip("/")


def _deliver(what: str, files: Iterable[Path], local: str, remote: str, uploaded: str, *, delete: bool) -> str:
    folder = Path(local).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        copies = [Path(shutil.copy(file, folder)) for file in files if file.is_file()]
    except OSError as error:
        raise PodfitError(f"Cannot write the {what} dump to {folder}: {error}") from None
    chosen = [file for file in copies if uploaded in file.name]
    if not remote or not chosen or Path(remote.removeprefix("file://")).expanduser().resolve() == folder.resolve():
        return f"The {what} dump is in {folder} ({len(copies)} files)."
    try:
        for file in chosen:
            write_output(f"{remote}/{file.name}", file.read_bytes())
    except PodfitError as error:
        raise PodfitError(f"{error} The {what} dump is still in {folder}.") from None
    for file in chosen if delete else ():  # only now, and only ours: the folder may hold other things
        file.unlink()
    return f"The {what} dump is in {remote} ({len(chosen)} files)."
