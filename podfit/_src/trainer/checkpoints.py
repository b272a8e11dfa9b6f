"""Orbax checkpoints: the state under its paths, and where the data stood."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from podfit._src.backends import trees
from podfit._src.errors import PodfitError
from podfit._src.llm.state import State
from podfit._src.settings import identity
from podfit._src.settings.plan import Plan
from podfit._src.settings.schema import OptimizerSettings

FORMAT_VERSION = 1
# Beside their shapes. The mesh, the batch and remat may change between the parts of a run.
_MEANING_OF_WEIGHTS = (
    "rope_max_timescale",
    "rope_scaling",
    "normalization_layer_epsilon",
    "sliding_window",
    "scale_tied_logits",
)
# A checkpoint that lacks one of these has it at its default.
_MEANING_IF_UNUSUAL = ("windowed", "yarn", "latent", "routing", "gate_limit", "num_experts_per_tok", "lora.lora_alpha")


def _by_path(state: State) -> dict[str, Any]:
    """Names and no classes, so that a checkpoint outlives Optax's."""
    return {".".join(map(str, keys)): leaf for keys, leaf in trees.leaves(state).items()}


class Checkpoints:
    """A checkpoint counts only once Orbax has renamed it into place, so a kill at any moment leaves a whole one."""

    def __init__(self, plan: Plan, data_identity: str) -> None:
        place = f"{plan.settings.run_directory.removeprefix('file://')}/checkpoints"
        self._place = place if "://" in place else str(Path(place).expanduser().absolute())
        ours, usual = identity.of(plan), identity.defaults()
        self._must_match = {key: ours[key] for key in _MEANING_OF_WEIGHTS} | {"the data": data_identity}
        self._must_match |= {key: ours[key] for key in _MEANING_IF_UNUSUAL if ours[key] != usual[key]}
        self._hyperparameters = plan.settings.model_dump(include=set(OptimizerSettings.model_fields))
        try:
            self._manager = ocp.CheckpointManager(
                self._place, options=ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
            )
        except (OSError, ImportError, KeyError) as error:
            why = "Orbax takes a folder or a gs:// URL." if isinstance(error, KeyError) else error
            raise PodfitError(f"Cannot keep checkpoints in {self._place}: {why}") from None

    @property
    def latest(self) -> int | None:
        """How many steps the newest checkpoint has behind it."""
        return self._manager.latest_step()

    def restore(self, steps: int, abstract: State) -> tuple[State, int, list[str]]:
        """The state, the number of rows that were read, and a notice for each hyperparameter that has changed."""
        wanted, where = _by_path(abstract), f"{self._place}/{steps}"
        try:
            progress = self._manager.restore(steps, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))[
                "progress"
            ]
            self._check(progress, wanted, where)
            arrays = self._manager.restore(steps, args=ocp.args.Composite(state=ocp.args.StandardRestore(wanted)))[
                "state"
            ]
        except (OSError, ValueError, KeyError) as error:
            raise PodfitError(
                f"{where} is damaged: {str(error)[:300]} Remove it to resume from the one before."
            ) from None
        changed = [
            f"{key}: was {then} up to step {steps}, and is now {self._hyperparameters[key]}. The same run goes on."
            for key, then in progress["hyperparameters"].items()
            if then != self._hyperparameters.get(key, then)
        ]
        state = jax.tree.unflatten(jax.tree.structure(abstract), [arrays[path] for path in wanted])
        return state, progress["rows_read"], changed

    def save(self, steps: int, state: State, rows_read: int) -> None:
        """Returns once the state is copied, and writes it in the background."""
        arrays = _by_path(state)
        progress = {
            "format_version": FORMAT_VERSION,
            "rows_read": rows_read,
            "must_match": self._must_match,
            "hyperparameters": self._hyperparameters,
            "arrays": _types(arrays),
        }
        items = ocp.args.Composite(state=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(progress))
        self._manager.save(steps, args=items, force=True)

    def close(self) -> None:
        self._manager.close()

    def _check(self, progress: dict[str, Any], wanted: dict[str, Any], where: str) -> None:
        if progress["format_version"] > FORMAT_VERSION:
            raise PodfitError(f"{where} has format version {progress['format_version']}. Upgrade podfit.")
        saved, ours = progress["arrays"] | progress["must_match"], _types(wanted) | self._must_match
        faults = [
            f"{name}: the checkpoint has {saved.get(name, 'none')}, and this run has {ours.get(name, 'none')}."
            for name in sorted(saved.keys() | ours.keys(), reverse=True)
            if saved.get(name) != ours.get(name)
        ]
        if faults:
            raise PodfitError(*faults[:5], f"{where} is of another run. Choose another run_name.")


def _types(arrays: dict[str, Any]) -> dict[str, str]:
    return {path: f"{array.dtype}{list(array.shape)}" for path, array in arrays.items()}
