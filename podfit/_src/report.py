"""The report: plain data, and the schema of `--json`. Bytes are per device."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

SCHEMA_VERSION = 1

Verdict = Literal["fits", "does_not_fit", "compiled", "no_answer"]
Stage = Literal["arguments", "buffer_assignment", "full"]

FINDING_CODES = (
    "not_donated",
    "padding",
    "recompiles",
    "replicated",
    "uncacheable",
    "unused_arguments",
    "unused_devices",
    "vmem_overflow",
)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", use_attribute_docstrings=True, defer_build=True)


class TargetInfo(_Record):
    name: str
    devices: int
    """Over all slices."""
    slices: int
    platform: str
    device_kind: str


class ModelInfo(_Record):
    name: str
    parameters: int
    mesh: dict[str, int]
    """The mesh axes that are longer than one."""
    attention: str
    global_batch_size: int
    sequence_length: int


class Buffer(_Record):
    name: str
    shape: str
    """On one device."""
    bytes: int
    unpadded_bytes: int
    role: str
    source: str | None = None
    """`file:line`. Arguments and buffers that the compiler made up have none."""


class Memory(_Record):
    total_bytes: int
    limit_bytes: int | None = None
    by_role: dict[str, int]
    """Adds up to `total_bytes`."""
    buffers: list[Buffer] = Field(default_factory=list)
    """The largest buffers that are live at the peak, largest first."""
    origin: Literal["compiler", "shapes", "compiler_error"] = "compiler"
    """Where `total_bytes` is from. The last two are lower bounds."""
    limit_origin: str | None = None
    executable_bytes: int | None = None
    """The finished executable's own count: arguments, outputs and temporaries, less aliases. Not on TPU."""
    host_bytes: int = 0
    """What one device offloads to its host."""
    host_total_bytes: int = 0
    """What all the devices of one host offload to it."""
    host_limit_bytes: int | None = None
    """Applies to `host_total_bytes`."""

    @property
    def over_device_limit(self) -> bool:
        return self.limit_bytes is not None and self.total_bytes > self.limit_bytes

    @property
    def over_host_limit(self) -> bool:
        return self.host_limit_bytes is not None and self.host_total_bytes > self.host_limit_bytes


class Finding(_Record):
    code: str
    message: str
    gain_bytes: int | None = None
    """The most that mending it can free."""


class Option(_Record):
    value: bool | int | float | str
    source: str

    @classmethod
    def of(cls, options: Mapping[str, tuple[bool | int | float | str, str]]) -> dict[str, "Option"]:
        return {name: cls(value=value, source=source) for name, (value, source) in options.items()}


class Report(_Record):
    """The answer to "will this step fit on that target, and why?"."""

    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    stage: Stage | None = None
    """How far the figures got. Null when there are none."""
    reason: str | None = None
    """Why there is no answer, or what besides device memory does not fit."""
    target: TargetInfo
    model: ModelInfo | None = None
    """Built-in models only."""
    program: str | None = None
    """Users' programs only."""
    step: str | None = None
    """The step that `memory` describes: the worst of `steps`."""
    steps: dict[str, int] = Field(default_factory=dict)
    """Each step's total bytes."""
    memory: Memory | None = None
    findings: list[Finding] = Field(default_factory=list)
    advice: list[str] = Field(default_factory=list)
    """What to try next. Untested: check again."""
    notes: list[str] = Field(default_factory=list)
    """What the figures do not cover."""
    notices: list[str] = Field(default_factory=list)
    """Settings that were accepted without changing the step."""
    options: dict[str, Option] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)
    cached: bool = False

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"
