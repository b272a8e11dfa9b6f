"""Logical axis rules: which mesh axes split each named dimension."""

from collections.abc import Mapping

from podfit._src.errors import Faults, did_you_mean
from podfit._src.settings.architecture import Axes
from podfit._src.settings.schema import Rules

Spec = tuple[tuple[str, ...], ...]

_BATCH, _FSDP, _TENSOR = ("data", "fsdp"), ("fsdp",), ("tensor",)

DEFAULT_RULES: Rules = (
    ("activation_batch", _BATCH),
    ("activation_batch_attn", _BATCH),
    ("activation_embed_and_logits_batch", _BATCH),
    ("activation_heads", _TENSOR),
    ("activation_mlp", _TENSOR),
    ("activation_vocab", _TENSOR),
    ("activation_embed", _TENSOR),
    ("vocab", _TENSOR),
    ("heads", _TENSOR),
    ("q_heads", _TENSOR),
    ("kv_heads", _TENSOR),
    ("mlp", _TENSOR),
    ("embed_vocab", _FSDP),
    ("embed_attn", _FSDP),
    ("embed", _FSDP),
    ("norm", _TENSOR),
)

# The model's activations, by their logical axes.
TOKENS: Axes = ("activation_batch", "activation_length")
RESIDUAL: Axes = ("activation_batch", "activation_norm_length", "activation_embed")
HEADS: Axes = ("activation_batch_attn", None, "activation_heads", None)
HIDDEN: Axes = ("activation_batch", "activation_length", "activation_mlp")
LOGITS: Axes = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")

# MaxText's other mesh axes. Rules copied from it name them, and here they have length one.
_IDLE_AXES = """diloco stage fsdp_transpose sequence context context_usp_ulysses context_autoregressive
    tensor_transpose tensor_sequence expert autoregressive data fsdp tensor""".split()  # noqa: SIM905


def merge(base: Rules, changes: Rules) -> Rules:
    """`changes` replace the rules of the same names."""
    changed = {name for name, _ in changes}
    return (*(rule for rule in base if rule[0] not in changed), *changes)


def check_axes(setting: str, axes: tuple[str, ...], mesh_axes: tuple[str, ...], faults: Faults) -> None:
    for axis in axes:
        if axis not in mesh_axes and axis not in _IDLE_AXES:
            faults.append(
                f"{setting} names the mesh axis {axis!r}, which does not exist.{did_you_mean(axis, mesh_axes)}"
            )
    if len(set(axes)) < len(axes):
        faults.append(f"{setting} names a mesh axis twice: {list(axes)}.")


def spec(axes: Axes, rules: Rules, mesh: Mapping[str, int]) -> Spec:
    """The mesh axes of each dimension. Earlier rules win, and a mesh axis splits one dimension at most."""
    chosen: dict[str | None, tuple[str, ...]] = {}
    for name, mesh_axes in rules:
        wanted = tuple(axis for axis in mesh_axes if mesh.get(axis, 1) > 1)
        taken = {axis for used in chosen.values() for axis in used}
        if name in axes and name not in chosen and taken.isdisjoint(wanted):
            chosen[name] = wanted
    return tuple(chosen.get(name, ()) for name in axes)
