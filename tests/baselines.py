"""The nine pinned sharding dumps. `make baselines` renews them."""

import shutil
from pathlib import Path

from conftest import podfit_cli

ROOT = Path(__file__).parent / "data" / "shardings"
_MESH = "ici_fsdp_parallelism=-1 ici_expert_parallelism"
# The model, target and settings, and MaxText's parameters in all and on one device.
CASES = [
    ("deepseek2-16b", "tpu7x-16", "", 15_706_484_224, 981_773_824),
    ("deepseek2-16b", "tpu7x-16", "custom_mesh_and_rule=pure-fsdp", 15_706_484_224, 981_773_824),
    ("deepseek2-16b", "v6e-16", f"{_MESH}=4", 15_706_484_224, 982_412_800),
    (
        "deepseek2-16b",
        "v6e-16",
        f"custom_mesh_and_rule=pipeline-large-moe {_MESH}=4 use_ring_of_experts=true",
        15_706_484_224,
        993_029_632,
    ),
    ("deepseek2-16b", "tpu7x-8", f"custom_mesh_and_rule=ep-as-cp {_MESH}=2", 15_706_484_224, 1_970_925_056),
    (
        "deepseek2-16b",
        "tpu7x-8",
        "custom_mesh_and_rule=cp-as-ep ici_fsdp_parallelism=-1 ici_context_parallelism=2 ici_expert_parallelism=2",
        15_706_484_224,
        1_964_699_136,
    ),
    ("qwen3-0.6b", "tpu7x-16", "", 596_049_920, 37_314_560),
    ("gpt-oss-20b", "tpu7x-16", "", 20_914_757_184, 1_313_642_784),
    ("gpt-oss-20b", "tpu7x-16", f"{_MESH}=2", 20_914_757_184, 1_310_325_024),
]


def write(case, root):
    model, target, words = case[:3]
    done = podfit_cli("shardings", "-m", model, "-t", target, *words.split(), "--baselines", root)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.splitlines()[-1].removeprefix("Wrote "))


if __name__ == "__main__":
    written = {write(case, ROOT) for case in CASES}
    for stale in set(ROOT.glob("*/*/*/*")) - written:
        shutil.rmtree(stale)
