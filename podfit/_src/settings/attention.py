"""Which attention kernel a step uses, and what that kernel asks of the sizes."""

from typing import Literal

from podfit._src.errors import Faults
from podfit._src.settings.schema import Settings
from podfit._src.targets.target import Target

Kernel = Literal["dot_product", "pallas_flash", "splash", "cudnn"]

SPLASH_LANES = 128
FLASH_MIN_BLOCK = 16


def kernel(settings: Settings, target: Target, faults: Faults, notices: list[str]) -> Kernel:
    platform = target.platform
    if settings.attention.startswith("cudnn"):
        faults += [f"attention={settings.attention} needs {need}." for need in _cudnn_needs(settings, target)]
        return "cudnn"
    if settings.attention == "dot_product" or (settings.attention == "autoselected" and platform == "cpu"):
        return "dot_product"
    needs = _splash_needs(settings) if platform == "tpu" else _flash_needs(settings)
    if needs and settings.attention == "autoselected":
        notices.append(f"attention=autoselected chose dot_product, since flash needs {' and '.join(needs)}.")
        return "dot_product"
    faults += [f"attention=flash needs {need}. Change that, or use attention=dot_product." for need in needs]
    return "splash" if platform == "tpu" else "pallas_flash"


def splash_blocks(settings: Settings) -> dict[str, int]:
    """The kernel's block sizes. As in MaxText, a block is at most the whole sequence."""
    names = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute"]
    names += [] if settings.sa_use_fused_bwd_kernel else ["q_dq", "kv_dq"]
    return {f"block_{name}": min(getattr(settings, f"sa_block_{name}"), settings.max_target_length) for name in names}


def _splash_needs(settings: Settings) -> list[str]:
    length, blocks = settings.max_target_length, splash_blocks(settings)
    if length % SPLASH_LANES:
        return [f"a max_target_length that is a multiple of {SPLASH_LANES}, not {length}"]
    needs = []
    for name, size in blocks.items():
        whole = name.removesuffix("_compute")
        outer, outer_name = (length, "max_target_length") if whole == name else (blocks[whole], f"sa_{whole}")
        if size % SPLASH_LANES or outer % size:
            needs.append(f"sa_{name} ({size}) to be a multiple of {SPLASH_LANES} that divides {outer_name} ({outer})")
    return needs


def _flash_needs(settings: Settings) -> list[str]:
    needs = []
    if settings.max_target_length % FLASH_MIN_BLOCK:
        needs.append(f"a max_target_length that is a multiple of {FLASH_MIN_BLOCK}, not {settings.max_target_length}")
    if settings.head_dim not in (16, 32, 64, 128, 256):
        needs.append(f"a head_dim that is a power of two from 16 to 256, not {settings.head_dim}")
    return needs


def _cudnn_needs(settings: Settings, target: Target) -> list[str]:
    platform, widest = target.platform, 128 if target.card and target.card.capability < 9 else 256
    needs = {
        f"a GPU target, not a {platform.upper()}; use attention=flash": platform != "gpu",
        "dtype=bfloat16 or float16, not float32": settings.dtype == "float32",
        f"a head_dim that is a multiple of 8, not {settings.head_dim}": settings.head_dim % 8 != 0,
        f"a head_dim of at most {widest} on this GPU, not {settings.head_dim}": settings.head_dim > widest,
    }
    return [need for need, unmet in needs.items() if unmet]
