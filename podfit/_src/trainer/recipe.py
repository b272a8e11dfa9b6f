"""What a run is to do, checked as far as it can be without JAX."""

import dataclasses
import glob
import math
import os
from pathlib import Path

from podfit._src import versions
from podfit._src.api import request
from podfit._src.artifact import container
from podfit._src.artifact.container import Artifact
from podfit._src.errors import Faults, PodfitError
from podfit._src.flags.known import guess
from podfit._src.options import Options
from podfit._src.settings import identity, resolve, sources, text
from podfit._src.settings.models import Record
from podfit._src.settings.plan import Plan
from podfit._src.settings.schema import Settings
from podfit._src.settings.sources import Given
from podfit._src.settings.traits import Traits
from podfit._src.targets import names
from podfit._src.targets.target import Target

_FILE_TYPES = ("text", "jsonl", "grain", "hf")
_DATA_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson")


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: resolve.ModelSettings
    target: Target | None  # None for whatever is attached
    artifact: Artifact | None
    options: Options
    flags: Options
    data_files: list[Path]  # none for synthetic data
    notices: list[str]

    @property
    def settings(self) -> Settings:
        return self.model.settings

    @property
    def keeps_checkpoints(self) -> bool:
        return self.settings.enable_checkpointing and bool(self.settings.base_output_directory)

    def plan(self, target: Target, faults: Faults, notices: list[str]) -> Plan | None:
        model = self.model
        if self.artifact and self.settings.sharding_tolerance is None:  # its shardings were accepted when it was made
            model = dataclasses.replace(
                model, settings=self.settings.model_copy(update={"sharding_tolerance": math.inf})
            )
        plan = request.plan_for(model, target, faults, notices)
        if plan and self.artifact and self.artifact.manifest.model and not faults:
            faults += [
                f"{key}: the artifact was compiled for {saved}, and this run asks for {wanted}."
                for key, (saved, wanted) in identity.differences(plan, self.artifact.manifest.model.identity).items()
            ]
        return plan


def prepare(given: Given, options: Options, faults: Faults) -> Recipe:
    notices: list[str] = []
    variables = sources.read_variables(os.environ, faults)
    written = {key: value for key, value in {**given.file, **variables, **given.command}.items() if text.typed(value)}
    artifact, saved = _artifact(str(written.get("compiled_trainstep_file", "")))
    model = resolve.for_model(given, variables, faults, notices, training=True, saved=saved)
    settings, target = model.settings, None
    with faults.gathering():
        if (settings.compile_topology or "local").lower() != "local":
            target = names.resolve(str(settings.compile_topology), settings.compile_topology_num_slices)
    flags, options = request.flags_and_options(settings, options, target, faults)
    recipe = Recipe(model, target, artifact, options, flags, _data_files(settings, faults, notices), notices)
    _check_run(recipe, faults, notices)
    if target:
        recipe.plan(target, faults, [])
    faults.raise_any()
    return recipe


def _artifact(path: str) -> tuple[Artifact | None, Record | None]:
    if not path:
        return None, None
    artifact = container.read(path)
    manifest = artifact.manifest
    if manifest.model is None:
        raise PodfitError(
            f"{path} holds {manifest.report.program}, not the built-in model. Call it through podfit.load."
        )
    return artifact, Record(manifest.settings, Traits.from_json(manifest.model.traits))


def _data_files(settings: Settings, faults: Faults, notices: list[str]) -> list[Path]:
    kind, place = settings.dataset_type, settings.dataset_path
    if kind == "synthetic" and (not place or "dataset_type" in settings.model_fields_set):
        notices += ["dataset_path: not read, since dataset_type=synthetic."] * bool(place)
        return []
    if kind not in ("synthetic", *_FILE_TYPES) or not place:
        faults.append(f"dataset_type={kind}: train takes synthetic data, or text or JSONL files in dataset_path=.")
        return []
    path = Path(place).expanduser()
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in _DATA_SUFFIXES and file.is_file())
    else:
        files = [path] if path.is_file() else [Path(name) for name in sorted(glob.glob(str(path)))]  # noqa: PTH207
    if settings.base_output_directory:  # runs may lie inside the data's folder
        output = Path(settings.base_output_directory).expanduser().resolve()
        files = [file for file in files if file.name != "metrics.jsonl" or output not in file.resolve().parents]
        files = [file for file in files if Path(settings.run_directory).resolve() not in file.resolve().parents]
    if not files:
        faults.append(f"dataset_path={place}: no local text or JSONL file is there. Give a file, a folder or a glob.")
    if not (settings.tokenizer_path or settings.load_parameters_path):
        faults.append("Text needs tokenizer_path=: a tokenizer.json, its folder or a hub id.")
    if len(settings.train_data_columns) != 1:
        faults.append("train_data_columns: name the one field of a JSONL line that holds its text.")
    return files


def _check_run(recipe: Recipe, faults: Faults, notices: list[str]) -> None:
    settings = recipe.settings
    if settings.steps < 0 and settings.learning_rate_schedule_steps < 0:
        faults.append("steps=-1 takes learning_rate_schedule_steps, which is not set.")
    if settings.enable_checkpointing and not settings.base_output_directory:
        if settings.model_fields_set & {"enable_checkpointing", "checkpoint_period"}:
            faults.append("Checkpoints need base_output_directory=.")
        notices.append("Without base_output_directory=, no checkpoint is kept.")
    earlier = Path(settings.run_directory).expanduser() / "checkpoints"
    if settings.base_output_directory and not settings.enable_checkpointing and any(earlier.glob("[0-9]*")):
        faults.append(f"{earlier} holds another run's checkpoints. Choose another run_name, or resume that run.")
    if target := recipe.target:
        if target.iree and not target.iree.runs_here:
            faults.append(f"{target.name} cannot run here. To train through IREE on this CPU, use -t iree-cpu.")
        with faults.gathering():
            versions.require_extra("iree", *["iree-base-runtime"] * bool(target.iree))
    if recipe.artifact:
        saved = recipe.artifact.manifest.steps[0].options
        faults += [
            f"{name}: an artifact's options are fixed, and it was not compiled with {name}={value}."
            for name, (value, source) in recipe.options.items()
            if source == "-O" and (name not in saved or guess(saved[name].value) != guess(value))
        ]
        if settings.dump_hlo or settings.dump_jaxpr:
            faults.append(
                "dump_hlo and dump_jaxpr: an artifact is neither traced nor compiled. Give them to `podfit compile`."
            )
    packages = ["orbax-checkpoint"] * recipe.keeps_checkpoints + ["safetensors"] * bool(settings.load_parameters_path)
    with faults.gathering():
        versions.require_extra("train", *packages, *(("grain", "tokenizers") if recipe.data_files else ()))
