"""What to try next, led by what takes the most memory."""

import math
import re
from collections.abc import Iterator

from podfit._src.analysis import roles
from podfit._src.api.request import Request
from podfit._src.program import Program
from podfit._src.report import Buffer, Memory, Report
from podfit._src.settings import remat, rules
from podfit._src.settings.plan import Plan
from podfit._src.sizes import format_bytes

_SHOWN = 4
_WORTH_NAMING = 0.05  # of the total
_RECIPE_FRACTION = 0.9  # of a GPU, which published recipes give to JAX
_ROOMY = 0.75  # of the limit
_ACTIVATIONS = (roles.TEMPORARIES, roles.SAVED_ACTIVATIONS)

Lever = tuple[int, str]  # the bytes that it acts on, and the advice


def next_steps(request: Request, report: Report) -> list[str]:
    memory, source = report.memory, request.source
    if memory is None or memory.limit_bytes is None or report.verdict == "no_answer":
        return []
    if report.fits and memory.total_bytes < _ROOMY * memory.limit_bytes:
        return [_use_the_room(source, memory.limit_bytes - memory.total_bytes)]
    steps = []
    if memory.over_host_limit:
        steps.append("Offload less, or use hosts with more memory.")
        if not memory.over_device_limit:
            return steps
    card = request.target.card
    if card and not request.settings.memory_limit:
        raised = _RECIPE_FRACTION * card.memory_bytes
        if memory.limit_bytes < memory.total_bytes <= raised:
            steps.append(
                f"XLA_PYTHON_CLIENT_MEM_FRACTION={_RECIPE_FRACTION}, here and in the real run, "
                f"raises the limit to {format_bytes(raised)}."
            )
    levers = _program_levers(memory) if isinstance(source, Program) else _model_levers(source, memory)
    if request.target.iree:  # which can neither shard, offload nor donate
        levers = _iree_levers(memory)
    for size, step in sorted(levers, key=lambda lever: -lever[0]):
        if size >= _WORTH_NAMING * memory.total_bytes:
            steps.append(step.replace("{}", format_bytes(size)))
    return steps[:_SHOWN]


def _use_the_room(source: Program | Plan, spare: int) -> str:
    if isinstance(source, Program):
        return f"{format_bytes(spare)} are free for a larger batch, or for less recomputation."
    lighter = ", or remat_policy=save_qkv_proj, which recomputes less" if source.kept == remat.Kept() else ""
    return f"{format_bytes(spare)} are free: try a larger per_device_batch_size{lighter}."


def _bytes(memory: Memory, *names: str) -> int:
    return sum(memory.by_role.get(name, 0) for name in names)


def _dims(buffer: Buffer) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", buffer.shape.partition("[")[2])]


def _score_bytes(memory: Memory) -> int:
    """Attention's score matrices have one long dimension twice, and it is not the model's width."""
    widths = {size for buffer in memory.buffers if buffer.role == roles.PARAMETERS for size in _dims(buffer)}
    total = 0
    for buffer in memory.buffers:
        dims = _dims(buffer)
        square = len(dims) >= 3 and max(dims) >= 1024 and dims.count(max(dims)) == 2
        if square and buffer.role in _ACTIVATIONS and (max(dims) not in widths or "attention" in buffer.name):
            total += buffer.bytes
    return total


def _program_levers(memory: Memory) -> Iterator[Lever]:
    activations, scores = _bytes(memory, *_ACTIVATIONS, roles.INPUTS), _score_bytes(memory)
    yield scores, "{} look like attention scores. A flash kernel, such as cuDNN's or splash, stores none."
    other = "Other activations" if scores else "Activations"
    yield activations - scores, other + " and inputs take {}. Use a smaller batch, and accumulate gradients."
    yield (
        _bytes(memory, roles.SAVED_ACTIVATIONS),
        "{} are saved for the backward pass. Put jax.checkpoint around each layer.",
    )
    yield _bytes(memory, *roles.STATE, roles.GRADIENTS), "State and gradients take {}. Shard them over more devices."
    yield _bytes(memory, roles.OUTPUTS), "Results take {}. Donate the arguments that they replace, or return less."


def _iree_levers(memory: Memory) -> Iterator[Lever]:
    yield _bytes(memory, roles.TEMPORARIES, roles.INPUTS), "Temporaries and inputs take {}. Use a smaller batch."
    state = _bytes(memory, *roles.STATE, roles.OUTPUTS)
    yield state, "State is held as arguments and again as results, {} in all. Use narrower types, or less of it."


def _model_levers(plan: Plan, memory: Memory) -> Iterator[Lever]:
    settings = plan.settings
    half_batch = f"per_device_batch_size={plan.microbatch / math.prod(plan.mesh.sizes.values()) / 2:g}"
    saved = _bytes(memory, roles.SAVED_ACTIVATIONS)
    activations = _bytes(memory, roles.TEMPORARIES) + saved
    if plan.attention == "dot_product" and (scores := _score_bytes(memory)):
        activations -= scores
        yield scores, "attention=flash stores no score matrices, which take {}."
    ways = plan.ways(plan.spec(rules.TOKENS, in_stage=True)[0]) * (
        plan.pipeline_microbatches if plan.model.stages > 1 else 1
    )
    if plan.microbatch % (2 * ways) == 0:
        half = f"{half_batch} gradient_accumulation_steps={plan.accumulation * 2}"
        yield activations, f"{half} keeps the global batch and about halves the activations, which take {{}}."
    elif plan.mesh.ici["fsdp"] % 2 == 0 and plan.model.kv_heads % (2 * plan.mesh.sizes["tensor"]) == 0:
        split = f"ici_tensor_parallelism={plan.mesh.ici['tensor'] * 2} {half_batch}"
        yield activations, f"{split} splits each sequence's activations, which take {{}}, over more devices."
    if plan.model.sparse and plan.expert_axes and not settings.capacity_factor:
        rows = sum(b.bytes for b in memory.buffers if "experts/" in b.name and b.role == roles.TEMPORARIES)
        yield rows, "Dropless experts keep room for the worst routing, {}. capacity_factor=1.25 drops tokens instead."
    if settings.max_target_length % (4 * settings.num_vocab_tiling * plan.ways(plan.context_axes)) == 0:
        logits = sum(b.bytes for b in memory.buffers if "loss/" in b.name and b.role in _ACTIVATIONS)
        yield logits, f"num_vocab_tiling={4 * settings.num_vocab_tiling} makes the logits, which take {{}}, in parts."
    if plan.kept is None or plan.kept.on_device:
        yield saved, "remat_policy=full keeps only each layer's input. Saved activations take {}."
    elif remat.LAYER_INPUT not in plan.kept.on_host:
        yield saved, "remat_policy=custom decoder_layer_input=offload moves {} of layer inputs to the host."
    state = _bytes(memory, *roles.STATE, roles.GRADIENTS)
    if plan.mesh.dcn["data"] > 1:
        shard = f"dcn_fsdp_parallelism={plan.mesh.dcn['data'] * plan.mesh.dcn['fsdp']} dcn_data_parallelism=1"
        yield state, f"{shard} shards state and gradients, which take {{}}, over the network too."
    else:
        yield state, "State and gradients take {}. With twice the devices under FSDP that halves."
    if plan.mesh.sizes["data"] > 1 and not settings.shard_optimizer_over_data:
        yield _bytes(memory, roles.OPTIMIZER_STATE), "shard_optimizer_over_data=true splits {} over the data axis too."
    if not settings.optimizer_memory_host_offload:
        yield _bytes(memory, roles.OPTIMIZER_STATE), "optimizer_memory_host_offload=true moves {} to the host."
