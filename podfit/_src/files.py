"""Bounded reads and atomic writes."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from podfit._src.errors import PodfitError
from podfit._src.sizes import format_bytes

MAX_INPUT_BYTES = 2**20


def read_input(path: Path) -> bytes:
    """The bytes of a settings or model file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise PodfitError(f"{path}: cannot read it: {error.strerror}.") from None
    if len(data) > MAX_INPUT_BYTES:
        raise PodfitError(f"{path} is larger than the limit of {format_bytes(MAX_INPUT_BYTES)}.")
    return data


@contextlib.contextmanager
def open_input(source: str) -> Iterator[IO[bytes]]:
    """A path or an fsspec URL that the user named."""
    try:
        if "://" in source:
            import fsspec

            with fsspec.open(source) as file:
                yield file
        else:
            with Path(source).expanduser().open("rb") as file:
                yield file
    except (OSError, ValueError, ImportError) as error:
        raise PodfitError(f"{source}: cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def read_bounded(source: str, limit_bytes: int) -> bytes:
    with open_input(source) as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise PodfitError(f"{source} is larger than the limit of {format_bytes(limit_bytes)}.")
    return data


def read_json(source: str, limit_bytes: int) -> Any:
    try:
        return json.loads(read_bounded(source, limit_bytes))
    except (ValueError, RecursionError) as error:
        raise PodfitError(f"{source}: not valid JSON: {error}.") from None


def is_file(place: str) -> bool:
    """Whether a path or URL holds a regular file."""
    if "://" not in place:
        return Path(place).expanduser().is_file()
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(place)
        return bool(filesystem.info(path)["type"] == "file")
    except FileNotFoundError:
        return False
    except (OSError, ValueError, ImportError) as error:
        raise PodfitError(f"{place}: cannot reach it: {error}") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    _write_together({path: data})


def _write_together(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are written."""
    drafts = {}
    try:
        for path, data in files.items():
            if path.exists() and not path.is_file():  # /dev/null or a pipe must not be replaced
                path.write_bytes(data)
                continue
            path = path.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{uuid.uuid4().hex}.tmp")
            drafts[path].write_bytes(data)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_output(destination: str, data: bytes) -> None:
    """Write to a path or an fsspec URL that the user named."""
    write_outputs({destination: data})


def write_outputs(files: Mapping[str, bytes]) -> None:
    """Write all or none, to one file system."""
    destination = next(iter(files))
    try:
        if "://" not in destination:
            return _write_together({Path(path).expanduser(): data for path, data in files.items()})
        import fsspec

        filesystem = fsspec.url_to_fs(destination)[0]
        paths = {fsspec.url_to_fs(url)[1]: data for url, data in files.items()}
        if "file" in filesystem.protocol:
            return _write_together({Path(path): data for path, data in paths.items()})
        with filesystem.transaction:
            for path, data in paths.items():
                with filesystem.open(path, "wb") as file:
                    file.write(data)
    except (OSError, ValueError, ImportError) as error:
        raise PodfitError(f"Cannot write {', '.join(files)}: {error}") from None
