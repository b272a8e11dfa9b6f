"""Run MaxText's `train_compile` for H100s that are not there.

MaxText wants real GPUs for a GPU target. This driver hands it described ones, lays the mesh out
with a reshape and stands in for three cuDNN checks. Everything else is MaxText's own.

Usage: maxtext_driver.py HOSTS GPU_DESCRIPTION_FILE key=value ...
"""

import os
import sys
from importlib import resources
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from maxtext.trainers.pre_train import train_compile
from maxtext.utils import maxtext_utils


def main(hosts: str, description: str, *settings: str) -> None:
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=Path(description).read_text(), topology=f"{hosts}x1x8"
    )

    def fsdp_mesh(config: Any, devices: Any = None) -> np.ndarray:
        return np.array(devices).reshape([-1 if axis == "fsdp" else 1 for axis in config.mesh_axes])

    train_compile.get_topology_desc = lambda **_: topology
    maxtext_utils.create_device_mesh = fsdp_mesh
    cudnn.check_cudnn_version = lambda: 91200
    cudnn.check_compute_capability = lambda _: True
    cudnn.is_cuda_compute_capability_equal = lambda capability: capability == "9.0"
    train_compile.main(
        [
            "train_compile",
            str(resources.files("maxtext") / "configs" / "base.yml"),
            "hardware=gpu",
            "skip_jax_distributed_system=true",
            f"compile_topology=v6e-{len(topology.devices)}",  # only sets the device count
            "compile_topology_num_slices=1",
            "log_config=false",
            "jax_cache_dir=",
            *settings,
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
