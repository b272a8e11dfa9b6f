"""The FLOPs that a step needs on paper: no recomputation, no padding, and only the experts that a token uses."""

from podfit._src.settings import weights
from podfit._src.settings.plan import Plan


def of_step(plan: Plan) -> float:
    """Over all devices."""
    model, length = plan.model, plan.settings.max_target_length
    a_token = 0.0
    for path, weight in weights.by_path(model).items():
        if weight.inputs or path == ("embedding" if model.tied else "logits"):
            share = model.chosen_experts / model.experts if "/experts_" in path else 1
            # The product, its input's gradient and, unless the weight is frozen, the weight's.
            a_token += 2 * weight.size * share * (3 if path in plan.trained else 2)
    for layer in range(model.layers):
        window = min(model.window(layer) or length, length)
        keys = window * (1 - window / length / 2)  # that a causal query sees, on average
        a_token += 3 * 2 * keys * model.heads * (model.head_dim + model.value_dim)
    return a_token * length * plan.microbatch * plan.accumulation
