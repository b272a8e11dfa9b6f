"""The parameter tree, cut into the weights that are trained and put together again."""

from typing import Any

from podfit._src.settings.plan import Plan

Tree = dict[str, Any]


def part(plan: Plan, tree: Tree, prefix: str = "") -> Tree:
    branches = {
        name: part(plan, branch, f"{name}/") if isinstance(branch, dict) else branch
        for name, branch in tree.items()
        if isinstance(branch, dict) or prefix + name in plan.trained
    }
    return {name: branch for name, branch in branches.items() if not isinstance(branch, dict) or branch}


def merged(tree: Tree, new: Tree) -> Tree:
    """`tree`, with the leaves that `new` has replaced."""
    return tree | {name: merged(tree[name], each) if isinstance(each, dict) else each for name, each in new.items()}
