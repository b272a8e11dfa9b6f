"""Orbax checkpoints: the state under its paths, and where the data stood."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from podfit._src.backends import trees
from podfit._src.errors import PodfitError
from podfit._src.llm.state import State

FORMAT_VERSION = 1


def _by_path(state: State) -> dict[str, Any]:
    """Names and no classes, so that a checkpoint outlives Optax's."""
    return {".".join(map(str, keys)): leaf for keys, leaf in trees.leaves(state).items()}


class Checkpoints:
    """A checkpoint counts only once Orbax has renamed it into place, so a kill at any moment leaves a whole one."""

    def __init__(self, run_directory: str, data_identity: str) -> None:
        place = f"{run_directory.removeprefix('file://')}/checkpoints"
        self._place = place if "://" in place else str(Path(place).expanduser().absolute())
        self._data_identity = data_identity
        try:
            self._manager = ocp.CheckpointManager(
                self._place, options=ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
            )
        except (OSError, ImportError) as error:
            raise PodfitError(f"Cannot keep checkpoints in {self._place}: {error}") from None

    @property
    def latest(self) -> int | None:
        """How many steps the newest checkpoint has behind it."""
        return self._manager.latest_step()

    def restore(self, steps: int, abstract: State) -> tuple[State, int]:
        """The state, and the number of rows that were read."""
        progress = self._manager.restore(steps, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))["progress"]
        wanted = _by_path(abstract)
        self._check(progress, wanted, f"{self._place}/{steps}")
        arrays = self._manager.restore(steps, args=ocp.args.Composite(state=ocp.args.StandardRestore(wanted)))["state"]
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[path] for path in wanted]), progress[
            "rows_read"
        ]

    def save(self, steps: int, state: State, rows_read: int) -> None:
        """Returns once the state is copied, and writes it in the background."""
        arrays = _by_path(state)
        progress = {
            "format_version": FORMAT_VERSION,
            "rows_read": rows_read,
            "data": self._data_identity,
            "arrays": _types(arrays),
        }
        items = ocp.args.Composite(state=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(progress))
        self._manager.save(steps, args=items, force=True)

    def close(self) -> None:
        self._manager.close()

    def _check(self, progress: dict[str, Any], wanted: dict[str, Any], where: str) -> None:
        if progress["format_version"] > FORMAT_VERSION:
            raise PodfitError(f"{where} has format version {progress['format_version']}. Upgrade podfit.")
        saved, ours = (
            progress["arrays"] | {"the data": progress["data"]},
            _types(wanted) | {"the data": self._data_identity},
        )
        faults = [
            f"{name}: the checkpoint has {saved.get(name, 'none')}, and this run has {ours.get(name, 'none')}."
            for name in sorted(saved.keys() | ours.keys(), reverse=True)
            if saved.get(name) != ours.get(name)
        ]
        if faults:
            raise PodfitError(*faults[:5], f"{where} is of another run. Choose another run_name.")


def _types(arrays: dict[str, Any]) -> dict[str, str]:
    return {path: f"{array.dtype}{list(array.shape)}" for path, array in arrays.items()}
