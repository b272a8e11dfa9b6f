"""The model's parameters from Hugging Face safetensors."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors

from podfit._src.errors import Faults, PodfitError
from podfit._src.llm import state
from podfit._src.llm.layout import Layout
from podfit._src.llm.model import Params
from podfit._src.settings.architecture import Architecture
from podfit._src.trainer import hub

_OUTER = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "logits": "lm_head"}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "wi_0": "mlp.gate_proj",
    "wi_1": "mlp.up_proj",
    "wo": "mlp.down_proj",
}
_FUSED = {"qkv": ("query", "key", "value"), "wi": ("wi_0", "wi_1")}


def load(layout: Layout, place: str) -> Params:
    """One weight is in host memory at a time."""
    model, abstract = layout.plan.model, state.abstract_state(layout).params
    path = hub.local_path("load_parameters_path", place, "model*.safetensors")
    files = sorted(path.glob("model*.safetensors")) or sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise PodfitError(f"load_parameters_path={place}: there is no .safetensors file in it.")
    with contextlib.ExitStack() as stack:
        try:
            opened: list[Any] = [stack.enter_context(safetensors.safe_open(file, "numpy")) for file in files]
        except (safetensors.SafetensorError, OSError) as error:
            raise PodfitError(f"load_parameters_path={place}: not whole safetensors files: {error}") from None
        homes = {name.removesuffix(".weight"): file for file in opened for name in file.keys()}  # noqa: SIM118
        _check(model, homes, place)

        def read(name: str) -> np.ndarray:
            return homes[name].get_tensor(f"{name}.weight")

        params: Params = {
            name: state.from_host(read(source).T if name == "logits" else read(source), abstract[name])
            for name, source in _OUTER.items()
            if name in abstract
        }
        params["layers"] = {
            name: state.from_host(np.stack([_of_layer(model, read, name, n) for n in range(model.layers)]), like)
            for name, like in abstract["layers"].items()
        }
    return params


def _of_layer(model: Architecture, read: Callable[[str], np.ndarray], name: str, layer: int) -> np.ndarray:
    """Torch stores a projection as [outputs, inputs]."""
    parts = [read(f"model.layers.{layer}.{_IN_A_LAYER[part]}").T for part in _FUSED.get(name, (name,))]
    if name == "qkv":
        return np.concatenate([part.reshape(model.width, model.kv_heads, -1, model.head_dim) for part in parts], 2)
    return np.stack(parts, 1) if name == "wi" else parts[0].reshape(model.layer_weights()[name].shape)


def _check(model: Architecture, homes: dict[str, Any], place: str) -> None:
    """The files must hold this model's weights, and nothing that it would leave out."""
    width, heads, kv_heads = model.width, model.heads * model.head_dim, model.kv_heads * model.head_dim
    shapes = {"embedding": [model.vocabulary, width], "logits": [model.vocabulary, width], "final_norm": [width]}
    shapes |= {"query": [heads, width], "key": [kv_heads, width], "value": [kv_heads, width], "out": [width, heads]}
    shapes |= {"wi_0": [model.mlp, width], "wi_1": [model.mlp, width], "wo": [width, model.mlp]}
    shapes |= {
        "attention_norm": [width],
        "mlp_norm": [width],
        "query_norm": [model.head_dim],
        "key_norm": [model.head_dim],
    }
    wanted = {_OUTER[name]: shapes[name] for name in model.outer_weights()}
    for part in (part for name in model.layer_weights() for part in _FUSED.get(name, (name,))):
        wanted |= {f"model.layers.{layer}.{_IN_A_LAYER[part]}": shapes[part] for layer in range(model.layers)}

    faults = Faults()
    for name, shape in wanted.items():
        if name not in homes:
            faults.append(f"{name}.weight: the model needs {shape}, and the files lack it.")
        elif (found := homes[name].get_slice(f"{name}.weight").get_shape()) != shape:
            faults.append(f"{name}.weight: the model needs {shape}, and the files have {found}.")
    spare = homes.keys() - wanted.keys() - {"lm_head"}  # a tied model's files may repeat the embedding under that name
    faults += [f"{name}: the model has no place for it." for name in sorted(spare) if not name.endswith("inv_freq")]
    if faults:
        raise PodfitError(
            *faults[:5], f"load_parameters_path={place} does not hold this model ({len(faults)} tensors differ)."
        )
