"""Whether a model's sizes divide over a mesh, and how evenly its weights do."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from podfit._src.settings import rules, weights

if TYPE_CHECKING:
    from podfit._src.settings.plan import Plan

DEFAULT_TOLERANCE = 0.02

# The first word that a logical axis has names its setting.
_SETTING_OF_WORD = {
    "batch": "the batch (per_device_batch_size × devices)",
    "length": "max_target_length",
    "embed": "base_emb_dim",
    "vocab": "vocab_size",
    "exp": "num_experts",
    "moe": "base_moe_mlp_dim",
    "mlp": "base_mlp_dim",
    "lora": "the rank of latent attention",
    "norm": "a norm's width",
    "layers": "base_num_decoder_layers",
    "kv": "head_dim",
}


class Split(NamedTuple):
    """One dimension that has to divide over some mesh axes."""

    setting: str
    size: int
    mesh_axes: tuple[str, ...]


def undivided(plan: "Plan") -> list[str]:
    faults, sizes = _of_pipeline(plan), plan.mesh.sizes
    for setting, size, mesh_axes in dict.fromkeys(_splits(plan)):
        if size % (ways := plan.ways(mesh_axes)):
            over = " × ".join(f"{axis}={sizes[axis]}" for axis in mesh_axes)
            faults.append(
                f"{setting} is {size}, which does not divide over {over}. "
                f"It needs a multiple of {ways}, such as {size + ways - size % ways}, or another mesh."
            )
    return faults


def _splits(plan: "Plan") -> Iterator[Split]:
    """Every dimension of every weight and activation, with the mesh axes that split it."""
    model, batch, length = plan.model, plan.microbatch, plan.settings.max_target_length
    arrays = [(weight.shape, weight.axes) for weight in weights.by_path(model).values()]
    hidden = [weight.shape[-2] for path, weight in weights.by_path(model).items() if path.endswith("/wo")]
    arrays += [
        ((batch, length), rules.TOKENS),
        ((batch, length, model.width), rules.RESIDUAL),
        ((batch, length, model.heads, model.head_dim), rules.HEADS),
        ((batch, length, model.kv_heads, model.head_dim), rules.HEADS),
        ((batch, length, model.vocabulary), rules.LOGITS),
        *(((batch, length, size), rules.HIDDEN) for size in hidden),
    ]
    if model.sparse:
        arrays.append(((model.experts,), rules.EXPERTS))
        yield Split(_setting_of("mlp_moe", model.expert_mlp, plan), model.expert_mlp, plan.expert_hidden_axes)
        yield Split("base_emb_dim", model.width, plan.expert_hidden_axes)
    for shape, axes in arrays:
        for size, name, mesh_axes in zip(shape, axes, plan.spec(axes), strict=True):
            if mesh_axes:
                yield Split(_setting_of(str(name), size, plan), size, mesh_axes)
    if plan.settings.data_sharding:
        for size, mesh_axes in zip((batch, length), plan.input_spec(), strict=False):
            yield Split("the input under data_sharding", size, mesh_axes)
    if plan.context_axes and plan.settings.context_parallel_strategy == "ulysses":
        both = plan.spec(rules.HEADS)[2] + plan.context_axes
        yield Split("base_num_kv_heads, which ulysses splits,", model.kv_heads, both)
    if (tiles := plan.settings.num_vocab_tiling) > 1:
        yield Split("max_target_length / num_vocab_tiling", length // tiles, plan.spec(rules.LOGITS)[1])


def _setting_of(axis: str, size: int, plan: "Plan") -> str:
    model, words = plan.model, axis.split("_")
    if "heads" in words:
        of_keys = (size != model.heads or axis == "kv_heads") and not model.traits.latent
        return "base_num_kv_heads" if of_keys else "base_num_query_heads"
    word = next((word for word in _SETTING_OF_WORD if word in words), None)
    if word == "norm" and size == model.width:
        word = "embed"
    elif word == "moe" and not plan.settings.base_moe_mlp_dim:
        word = "mlp"
    elif word == "mlp" and size != model.mlp:
        return "base_moe_mlp_dim × the shared experts"
    return _SETTING_OF_WORD[word] if word else axis


def _of_pipeline(plan: "Plan") -> list[str]:
    model, faults = plan.model, []
    if model.stages == 1:
        return []
    layers, a_round = model.staged_layers or model.layers_of_the_last_kind, model.stages * model.per_stage
    if layers % a_round or layers > model.layers_of_the_last_kind:
        most = min(layers, model.layers_of_the_last_kind) // a_round * a_round
        fix = f"pipeline_parallel_layers={most} runs the rest before the pipeline" if most else "Use fewer stages"
        faults.append(
            f"The pipeline has {layers} layers. It needs a multiple of {a_round} ({model.stages} stages × "
            f"{model.per_stage} by num_layers_per_pipeline_stage), and at most {model.layers_of_the_last_kind}. {fix}."
        )
    parts = plan.pipeline_microbatches
    ways = math.lcm(*(plan.ways(plan.spec(axes, in_stage=True)[0]) for axes in (rules.TOKENS, rules.HEADS)))
    if parts % model.stages:
        faults.append(f"num_pipeline_microbatches={parts} must be a multiple of the {model.stages} stages.")
    elif plan.microbatch % (parts * ways):
        faults.append(
            f"The batch of {plan.microbatch} sequences does not divide into num_pipeline_microbatches={parts} × "
            f"the {ways} ways in which a stage splits each. Make it a multiple of {parts * ways}."
        )
    return faults


def too_much_replicated(plan: "Plan") -> list[str]:
    """Compares a device's parameters with an even split over every axis that is there to split them."""
    sizes, tolerance = plan.mesh.sizes, plan.settings.sharding_tolerance
    whole = math.prod(sizes.values()) // sizes["data"]
    even, excess = 0.0, {}
    for path, weight in weights.by_path(plan.model).items():
        share = weight.size / (whole if path.startswith("layers/") else whole // sizes["stage"])
        even += share
        # No mesh splits norms, biases and adapters fully, so they count only against a tolerance that was asked for.
        if tolerance is not None or (weight.fan_in and weights.ADAPTER not in path):
            excess[path] = weight.size / plan.ways(sum(plan.spec(weight.axes), ())) - share
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    if (over := sum(excess.values()) / even) <= tolerance:
        return []
    paths = [path for path in sorted(excess, key=lambda path: -excess[path]) if excess[path] > 0]
    return [
        f"sharding_tolerance={tolerance:g}: a device holds {over:.1%} more parameters than an even split over {whole} "
        f"would give. Not fully sharded: {', '.join(paths)}. "
        f"If that is meant, set sharding_tolerance={math.ceil(over * 100) / 100:g}."
    ]
