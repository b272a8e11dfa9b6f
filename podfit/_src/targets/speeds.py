"""Nominal speeds of one device, for the step-time estimate."""

import dataclasses

from podfit._src.targets.gpu import CARDS
from podfit._src.targets.target import Target
from podfit._src.targets.tpu import GENERATIONS


@dataclasses.dataclass(frozen=True)
class Speeds:
    """Operations or bytes a second. Links count one way."""

    bf16: float
    int8: float
    fp8: float
    hbm: float
    ici: float  # all of a GPU's NVLinks, or one link of a TPU
    dcn: float
    host: float

    def of_matmul(self, dtype: str, platform: str) -> float:
        if dtype.startswith(("f8", "f4")):
            return self.fp8
        if dtype in ("s8", "u8", "s4", "u4"):
            return self.int8
        # By default a GPU multiplies float32 as TF32, at half the rate, and a TPU as bfloat16.
        return self.bf16 / 2 if platform == "gpu" and dtype not in ("bf16", "f16") else self.bf16


_PCIE_4, _PCIE_5 = 1.6e10, 3.2e10  # two GPUs share sixteen lanes to the host
# The network of an H200 or B200 host is taken to be an H100 host's.
_OF_CARDS = {
    "a100": Speeds(3.12e14, 6.24e14, 3.12e14, 2.0e12, 3e11, 2e11 / 8, _PCIE_4),
    "a100-40gb": Speeds(3.12e14, 6.24e14, 3.12e14, 1.555e12, 3e11, 2e11 / 8, _PCIE_4),
    "h100": Speeds(9.9e14, 1.98e15, 1.98e15, 3.35e12, 4.5e11, 4e11 / 8, _PCIE_5),
    "h200": Speeds(9.9e14, 1.98e15, 1.98e15, 4.8e12, 4.5e11, 4e11 / 8, _PCIE_5),
    "b200": Speeds(2.25e15, 4.5e15, 4.5e15, 8e12, 9e11, 4e11 / 8, _PCIE_5),
}
# A tpu7x device is half a chip.
_OF_TPUS = {
    "v4": Speeds(2.75e14, 2.75e14, 2.75e14, 1.23e12, 4.5e10, 2.5e10 / 4, 1.5e10),
    "v5e": Speeds(1.97e14, 3.94e14, 1.97e14, 8.2e11, 4.5e10, 2.5e10 / 4, 1.5e10),
    "v5p": Speeds(4.59e14, 9.18e14, 4.59e14, 2.46e12, 9e10, 2.5e10 / 4, 1.5e10),
    "v6e": Speeds(9.2e14, 1.84e15, 9.2e14, 1.64e12, 9e10, 1.25e10, 3.2e10),
    "tpu7x": Speeds(*(rate / 2 for rate in (2.31e15, 2.31e15, 4.6e15, 7.4e12, 9e10, 1.25e10, 1.5e10))),
}
_BY_KIND = {CARDS[name].kind: speeds for name, speeds in _OF_CARDS.items()}
_BY_KIND |= {GENERATIONS[name].device_kind: speeds for name, speeds in _OF_TPUS.items()}


def of(target: Target) -> Speeds | None:
    return _BY_KIND.get(target.device_kind)
