"""The kernels of `examples/collectives.py`, each with one edit. `harmless` ones leave it sound."""

import re
import types
from pathlib import Path
from typing import NamedTuple

COLLECTIVES = Path(__file__).parents[1] / "examples" / "collectives.py"
KERNELS = (
    "ring_all_gather",
    "bidirectional_all_gather",
    "reduce_scatter",
    "all_reduce",
    "all_to_all",
    "double_buffered_copy",
    "collective_matmul",
)


class Mutant(NamedTuple):
    kernel: str
    kind: str
    old: str
    new: str
    harmless: bool = False

    def source(self):
        text = COLLECTIVES.read_text()
        start = text.index(f"def {self.kernel}_kernel")
        end = text.index("\n\n\ndef ", start)
        old = re.escape(self.old).replace(r"\|", r"\n( +)")  # a bar is a line break
        body, count = re.subn(old, self.new.replace("|", r"\n\1"), text[start:end], count=1)
        assert count or not self.old, self
        text = text[:start] + body + text[end:]
        if self.kind == "no barrier":
            own = "collective_id=0 if communicates else None"
            text = text.replace(own, f"skip_device_barrier={not self.harmless}")
        return text

    def build(self):
        module = types.ModuleType("mutant")
        exec(compile(self.source(), "mutant.py", "exec"), vars(module))
        return getattr(module, self.kernel)


def original(kernel):
    return Mutant(kernel, "none", "", "", harmless=True)


def _of(kernel, *rows):
    return [Mutant(kernel, *row) for row in rows]


DROPPED, MOVED, SLOT, NEIGHBOUR, COUNT, BARRIER = (
    "wait dropped",
    "wait moved",
    "wrong slot",
    "wrong neighbour",
    "wrong count",
    "no barrier",
)
MUTANTS = [
    *_of(
        "ring_all_gather",
        (DROPPED, "copy.wait_send()", "pass"),
        (DROPPED, "copy.wait_recv()", "pass"),
        (MOVED, "copy.start()|copy.wait_send()|copy.wait_recv()", "copy.wait_recv()|copy.start()|copy.wait_send()"),
        (MOVED, "copy.wait_send()|copy.wait_recv()", "copy.wait_recv()|copy.wait_send()", True),
        (SLOT, "received.at[step]", "received.at[0]"),
        (SLOT, "received.at[step]", "received.at[step + 1]"),
        (SLOT, "(me + size - step) % size", "(me + size - step - 1) % size"),
        (NEIGHBOUR, "received.at[step], right", "received.at[step], left"),
        (NEIGHBOUR, "received.at[step], right", "received.at[step], me + 1"),
        (NEIGHBOUR, "meet(left, right)", "meet(right)"),
        (NEIGHBOUR, "meet(left, right)", "meet(left)", True),
        (COUNT, "pl.loop(0, size - 1)", "pl.loop(0, size - 1 - (me == 0))"),
        (BARRIER, "meet(left, right)", "pass"),
        (BARRIER, "meet(left, right)", "pass", True),  # the compiler's own barrier takes its place
    ),
    *_of(
        "bidirectional_all_gather",
        (DROPPED, "leftwards.wait()", "leftwards.wait_send()"),
        (DROPPED, "rightwards.wait()", "rightwards.wait_recv()"),
        (MOVED, "leftwards.start()|rightwards.wait()", "leftwards.wait()|leftwards.start()"),
        (MOVED, "leftwards.start()|rightwards.wait()", "rightwards.wait()|leftwards.start()", True),
        (SLOT, "pl.ds(8, 8)", "pl.ds(0, 8)"),
        (SLOT, "received.at[1, step]", "received.at[1, 0]"),
        (NEIGHBOUR, "received.at[1, step], left", "received.at[1, step], right"),
        (BARRIER, "meet(left, right)", "pass"),
    ),
    *_of(
        "reduce_scatter",
        (DROPPED, "pl.when(step >= 2)(lambda: pl.semaphore_wait(room))", "pass"),
        (DROPPED, "copy.wait_send()", "pass"),
        (MOVED, "copy.wait_recv()|out_ref[0] = inbox[slot]", "out_ref[0] = inbox[slot]|copy.wait_recv()|inbox[slot]"),
        (MOVED, "copy.wait_send()|copy.wait_recv()", "copy.wait_recv()|out_ref[0] = inbox[slot]|copy.wait_send()"),
        (SLOT, "inbox.at[slot]", "inbox.at[0]"),
        (SLOT, "= inbox[slot]", "= inbox[1 - slot]"),
        (NEIGHBOUR, "device_id=(left,)", "device_id=(right,)"),
        (COUNT, "step < size - 3", "step < size - 2"),
        (COUNT, "step >= 2", "step >= 1"),
        (BARRIER, "meet(left, right)", "pass"),
    ),
    *_of(
        "all_reduce",
        (DROPPED, "pl.semaphore_signal(room, device_id=(left,))|pl.semaphore_wait(room)", "pass"),
        (DROPPED, "copy.wait_recv()", "pass"),
        (MOVED, "copy.wait_recv()|out_ref[0] += passing[empty]", "out_ref[0] += passing[empty]|copy.wait_recv()"),
        (SLOT, "passing.at[full], passing.at[empty]", "passing.at[full], passing.at[full]"),
        (SLOT, "received.at[empty]", "received.at[0]", True),  # `room` lets only one arrive at a time
        (NEIGHBOUR, "device_id=(left,)", "device_id=(right,)"),
        (COUNT, "pl.semaphore_wait(room)", "pl.semaphore_wait(room, 2)"),
        (COUNT, "pl.semaphore_signal(room, ", "pl.semaphore_signal(room, 2, "),
    ),
    *_of(
        "all_to_all",
        (DROPPED, "copy.wait()", "copy.wait_recv()"),
        (MOVED, "out_ref[me] = x_ref[me]", "copies.pop().wait(); out_ref[me] = out_ref[others[0]]"),
        (SLOT, "out_ref.at[me]", "out_ref.at[other]"),
        (NEIGHBOUR, "meet(*others)", "meet(*others[:1])"),
        (COUNT, "for copy in copies:|copy.wait()", "for copy in copies[1:]:|copy.wait()"),
        (BARRIER, "meet(*others)", "pass"),
    ),
    *_of(
        "double_buffered_copy",
        (DROPPED, "load(part).wait()", "pass"),
        (DROPPED, "store(parts - 1).wait()", "pass"),
        (
            MOVED,
            "store(part - 1).wait())|pl.when(part + 1 < parts)(lambda: load(part + 1).start())",
            "None)|pl.when(part < 5)(lambda: load(part + 1).start())|pl.when(part > 0)(lambda: store(part - 1).wait())",
        ),
        (MOVED, "load(part).wait()|store(part).start()", "store(part).start()|load(part).wait()"),
        (SLOT, "buffers.at[part % 2], loaded", "buffers.at[0], loaded"),
        (SLOT, "loaded.at[part % 2]", "loaded.at[0]"),
        (COUNT, "part + 1 < parts", "part < parts"),
    ),
    *_of(
        "collective_matmul",
        (DROPPED, "pl.when(step > 0)(lambda: pl.semaphore_wait(room))", "pass"),
        (
            MOVED,
            "pl.when(step > 0)(lambda: pl.semaphore_wait(room))|copy.start()",
            "copy.start()|pl.when(step > 0)(lambda: pl.semaphore_wait(room))",
        ),
        (SLOT, "= passing[now] @", "= passing[later] @"),
        (NEIGHBOUR, "device_id=(left,)", "device_id=(me,)"),
        (COUNT, "step < size - 2", "step < size - 3"),
        (BARRIER, "meet(left, right)", "pass"),
    ),
]
