"""A model's record from a Hugging Face `config.json`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from podfit._src.errors import PodfitError
from podfit._src.files import read_input
from podfit._src.settings.models import HUB_ID, Record, RopeScaling, Traits, dense
from podfit._src.settings.schema import Amount, Count, Positive

_FAMILIES = ("llama", "mistral", "qwen3")


class _Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] | None = None
    type: Literal["default", "linear", "llama3"] = "default"  # the older name of rope_type
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0


class _Config(BaseModel):
    """A size is never guessed. Fields that older files leave out have the meaning that `transformers` gives."""

    model_config = ConfigDict(protected_namespaces=())

    model_type: str
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Amount = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    sliding_window: Count | None = None
    use_sliding_window: Literal[False] | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    attention_dropout: Annotated[Amount, Field(le=0)] | None = None


def locate(name: str) -> Path | None:
    """The file that `name` stands for: itself, a folder's, or a hub model's."""
    path = Path(name[:255] if "/" not in name else name).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix.lower() == ".json":
        return path
    return _download(name) if re.fullmatch(HUB_ID, name) else None


def _download(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise PodfitError(
            f"{repository} is no folder here, and the Hugging Face hub did not give its config.json "
            f"({type(error).__name__}). Check the name and your access, or give the file's path."
        ) from None


def read_record(path: Path) -> Record:
    config = _parse(path)
    rope = config.rope_parameters or config.rope_scaling or _Rope()
    traits = Traits(
        qk_norm=config.model_type == "qwen3",
        rope_scaling=_rope_scaling(rope, path),
        sliding_window=config.sliding_window if config.model_type == "mistral" else None,
        scale_tied_logits=False,
    )
    return dense(
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads or config.num_attention_heads,
        vocabulary=config.vocab_size,
        rope=rope.rope_theta or config.rope_theta,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        traits=traits,
    )


def _parse(path: Path) -> _Config:
    try:
        content = json.loads(read_input(path), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise PodfitError(f"{path}: not valid JSON: {error}.") from None
    except RecursionError:
        raise PodfitError(f"{path}: nesting is too deep for a config.json.") from None
    family = content.get("model_type") if isinstance(content, dict) else None
    if family not in _FAMILIES:
        raise PodfitError(
            f"{path}: model_type is {family!r}, and podfit's model builds {', '.join(_FAMILIES)}. "
            "Check any other model with --program."
        )
    # Only Llama's files may leave these out: for the others `transformers` fills in one model's sizes.
    needed = {"mistral": ["num_key_value_heads"], "qwen3": ["num_key_value_heads", "head_dim"]}.get(family, [])
    faults = [f"{path}: {field}: Field required." for field in needed if field not in content]
    try:
        config = _Config.model_validate(content)
    except ValidationError as error:
        for problem in error.errors():
            found = "" if problem["type"] == "missing" else f" is {str(problem['input'])[:80]}"
            faults.append(f"{path}: {'.'.join(map(str, problem['loc']))}{found}: {problem['msg']}.")
    if faults:
        raise PodfitError(*faults)
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"{key} is set twice")
        content[key] = value
    return content


def _rope_scaling(rope: _Rope, path: Path) -> RopeScaling | None:
    kind = rope.rope_type or rope.type
    if kind == "default":
        return None
    if rope.factor is None or (kind == "llama3" and rope.original_max_position_embeddings is None):
        raise PodfitError(f"{path}: {kind} rope scaling lacks its factor or original_max_position_embeddings.")
    length = rope.original_max_position_embeddings if kind == "llama3" else None
    return RopeScaling(rope.factor, length, rope.low_freq_factor, rope.high_freq_factor)
