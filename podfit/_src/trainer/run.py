"""The training loop."""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from podfit._src.backends import loading
from podfit._src.errors import Faults, PodfitError
from podfit._src.llm import inventory
from podfit._src.llm import state as state_lib
from podfit._src.llm.layout import Layout, make_mesh
from podfit._src.llm.optimizer import Hyperparameters
from podfit._src.llm.state import State
from podfit._src.settings import identity, weights
from podfit._src.settings.schema import RunSettings
from podfit._src.trainer import cluster, data, executable
from podfit._src.trainer.metrics import MetricsFile, StepMetrics
from podfit._src.trainer.progress import Start, Summary, Watcher
from podfit._src.trainer.recipe import Recipe

if TYPE_CHECKING:
    from podfit._src.trainer.checkpoints import Checkpoints

# Run settings that may differ between the processes of one run.
_PER_PROCESS = {"dataset_path", "tokenizer_path", "load_parameters_path", "jax_cache_dir", "metrics_file"}


def train(recipe: Recipe, watcher: Watcher) -> Summary:
    began = time.monotonic()
    executable.use_cache(recipe)
    layout = _layout(recipe, watcher)
    watcher = watcher if jax.process_index() == 0 else Watcher()
    if recipe.settings.debug_sharding:
        watcher.shardings(inventory.take(layout))
    with contextlib.ExitStack() as stack:
        source = _source(recipe, stack, watcher)
        same = recipe.settings.model_dump(include=RunSettings.model_fields.keys() - _PER_PROCESS)
        cluster.agree("settings", identity.of(layout.plan) | same | {"the data": source.identity})
        watcher.stage("loading the executable" if recipe.artifact else "compiling")
        step = executable.load(recipe) if recipe.artifact else executable.compile_once(recipe, layout, watcher.notices)
        checkpoints = None
        if recipe.keeps_checkpoints:
            from podfit._src.trainer.checkpoints import Checkpoints

            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(layout.plan, source.identity)))
        return _Loop(recipe, layout, checkpoints, watcher).run(step, source, began)


def _layout(recipe: Recipe, watcher: Watcher) -> Layout:
    target, faults = cluster.start(recipe), Faults()
    if recipe.artifact and (found := loading.obstacles(recipe.artifact, recipe.artifact.manifest.steps[0])):
        raise PodfitError(*found)
    notices = list(recipe.notices)
    plan = recipe.plan(target, faults, notices)
    faults.raise_any()
    assert plan
    watcher.notices(notices)
    return Layout(plan, make_mesh(plan, jax.devices()))


def _source(recipe: Recipe, stack: contextlib.ExitStack, watcher: Watcher) -> data.Source:
    settings = recipe.settings
    if not recipe.data_files:
        return data.synthetic(settings)
    from podfit._src.trainer import corpus

    watcher.stage("tokenizing")
    folder = settings.run_directory.removeprefix("file://")
    if not settings.base_output_directory or "://" in folder:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="podfit-"))
    try:
        return data.from_corpus(
            corpus.prepare(recipe.data_files, settings, Path(folder).expanduser() / "tokens"), settings
        )
    except OSError as error:
        raise PodfitError(f"Cannot prepare the data: {error}") from None


class _Loop:
    def __init__(self, recipe: Recipe, layout: Layout, checkpoints: "Checkpoints | None", watcher: Watcher) -> None:
        self._recipe, self._layout, self._checkpoints, self._watcher = recipe, layout, checkpoints, watcher
        settings, plan = recipe.settings, layout.plan
        self._steps = settings.learning_rate_schedule_steps if settings.steps == -1 else settings.steps
        self._rows_a_step = plan.microbatch * plan.accumulation
        self._first = (checkpoints and checkpoints.latest) or 0
        cluster.agree("checkpoint", {"the step to resume from": self._first})

    def run(self, step: executable.TrainStep, source: data.Source, began: float) -> Summary:
        settings = self._recipe.settings
        place = settings.metrics_file or (settings.base_output_directory and f"{settings.run_directory}/metrics.jsonl")
        self._watcher.stage("restoring" if self._first else "initialising")
        state, rows_read = self._first_state()
        log = MetricsFile(place, self._first) if place and jax.process_index() == 0 else None
        target: Any = self._recipe.target
        through_iree = bool(target and target.iree)
        origin = (
            "from the artifact" if self._recipe.artifact else "compiled" + " or from JAX's cache" * (not through_iree)
        )
        start = Start(
            self._first,
            self._steps,
            weights.count(self._layout.plan.model),
            f"{jax.device_count()} × {(target if through_iree else jax.devices()[0]).device_kind}",
            origin,
            "its checkpoint" if self._first else settings.load_parameters_path or "random weights",
            settings.dataset_path if self._recipe.data_files else "synthetic data",
        )
        self._watcher.started(start)
        summary = Summary(start, None, None, place or None)
        try:
            for metrics, state in self._stepping(step, state, source, rows_read):  # noqa: B020
                summary = summary._replace(
                    last=metrics, seconds_to_first_step=summary.seconds_to_first_step or time.monotonic() - began
                )
                self._watcher.stepped(metrics)
                if log:
                    log.add(metrics)
                if not math.isfinite(metrics.loss + metrics.gradient_norm):
                    return summary._replace(failure=f"The loss or its gradient is not finite at step {metrics.step}.")
                done = metrics.step + 1
                preempted = cluster.is_preempted(metrics.step)
                if self._checkpoints and (done % settings.checkpoint_period == 0 or done == self._steps or preempted):
                    if log:
                        log.flush()
                    self._checkpoints.save(done, state, rows_read + (done - self._first) * self._rows_a_step)
                if preempted and done < self._steps:
                    return summary._replace(failure=f"A process was told to end (SIGTERM), after {done} steps.")
        finally:
            if log:
                log.flush()
        counts = jax.local_devices()[0].memory_stats() or {}
        return summary._replace(peak_device_bytes=counts.get("peak_bytes_in_use"))

    def _first_state(self) -> tuple[State, int]:
        settings, params = self._recipe.settings, None
        if self._checkpoints and self._first:
            state, rows_read, changed = self._checkpoints.restore(self._first, state_lib.abstract_state(self._layout))
            self._watcher.notices(changed)
            return state, rows_read
        if settings.load_parameters_path:
            from podfit._src.trainer import pretrained

            params = pretrained.load(self._layout, settings.load_parameters_path)
        return state_lib.initial_state(self._layout, settings.init_weights_seed, params), 0

    def _stepping(
        self, step: executable.TrainStep, state: State, source: data.Source, rows_read: int
    ) -> Iterator[tuple[StepMetrics, State]]:
        scalar = jax.ShapeDtypeStruct((), np.float32, sharding=self._layout.sharding())
        values = Hyperparameters.of(self._recipe.settings)
        hyper = jax.tree.map(lambda value: state_lib.from_host(value, scalar), values)
        tokens = self._rows_a_step * self._recipe.settings.max_target_length
        batches = data.batches(source, self._layout, rows_read, max(self._steps - self._first, 0))
        batch = next(batches, None)
        for number in range(self._first, self._steps):
            began = time.perf_counter()
            state, results = step(state, batch, hyper)
            batch = next(batches, None)  # while the devices work
            loss, rate, norm = float(results.loss), float(results.learning_rate), float(results.gradient_norm)
            seconds = time.perf_counter() - began
            yield StepMetrics(number, loss, rate, norm, seconds, tokens / seconds), state
