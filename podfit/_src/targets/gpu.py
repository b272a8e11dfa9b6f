"""GPU cards, with the figures that XLA's compiler asks for."""

import dataclasses

GPUS_PER_HOST = 8


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str
    memory_bytes: int  # as CUDA reports it, which is less than the name on the box
    capability: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    bytes_per_second: int
    l2_bytes: int
    shared_bytes_per_core: int


_A100 = Card("NVIDIA A100-SXM4-80GB", 85_100_068_864, 8, 108, 64, 1.41, 2_039_040_000_000, 40 << 20, 164 << 10)
_H100 = Card("NVIDIA H100 80GB HBM3", 84_942_979_072, 9, 132, 128, 1.98, 3_352_320_000_000, 50 << 20, 228 << 10)

# Figures are those of XLA's own target descriptions, but for the H200's memory: XLA lists more than a real
# card gave, so it is worked back from the 112,583,507,968 bytes that JAX's 75% came to there.
CARDS = {
    "a100": _A100,
    "a100-40gb": dataclasses.replace(
        _A100, kind="NVIDIA A100-SXM4-40GB", memory_bytes=42_298_834_944, bytes_per_second=1_555_200_000_000
    ),
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100, kind="NVIDIA H200", memory_bytes=150_111_343_958, bytes_per_second=4_800_000_000_000
    ),
    "b200": Card("NVIDIA B200", 191_502_876_672, 10, 148, 128, 1.965, 7_672_320_000_000, 132_644_864, 228 << 10),
}
