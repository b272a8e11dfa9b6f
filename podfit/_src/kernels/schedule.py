"""Runs a trace as far as it goes, with one event held back if asked."""

import collections
import dataclasses
from typing import Literal, NamedTuple

from podfit._src.kernels.events import Copy, Place, Region, Signal, Trace, Wait


class Hold(NamedTuple):
    """An event that does not happen, or a copy that starts and does not finish its reading or its writing."""

    place: Place
    part: Literal["event", "read", "write"] = "event"


@dataclasses.dataclass
class Run:
    positions: list[int]  # how many events each thread got through
    order: list[Place]
    values: dict[Region, int]

    def reached(self, place: Place) -> bool:
        return self.positions[place[0]] > place[1]


def run(trace: Trace, hold: Hold | None = None, *, in_order: bool = False) -> Run:
    """With `in_order`, a copy does not begin until those before it in its queue are done."""
    state = Run([0] * len(trace.threads), [], collections.defaultdict(int))
    ready = collections.deque(range(len(trace.threads)))
    blocked: dict[int, Region] = {}
    values, stuck_queue = state.values, None

    def signal(semaphore: Region | None, amount: int) -> None:
        if semaphore:
            values[semaphore] += amount
            if blocked.get(semaphore.owner) == semaphore:
                del blocked[semaphore.owner]
                ready.append(semaphore.owner)

    while ready:
        thread = ready.popleft()
        events = trace.threads[thread]
        for position in range(state.positions[thread], len(events)):
            event, held = events[position], hold.part if hold and hold.place == (thread, position) else None
            if held == "event":
                break
            if isinstance(event, Wait):
                if values[event.semaphore] < event.amount:
                    blocked[thread] = event.semaphore
                    break
                values[event.semaphore] -= event.amount
            elif isinstance(event, Signal):
                signal(event.semaphore, event.amount)
            elif isinstance(event, Copy) and (thread, event.queue) != stuck_queue:
                signal(event.sent, event.amount - (held == "read"))
                signal(event.received, event.amount - (held is not None))
                if held and in_order and event.queue is not None:
                    stuck_queue = thread, event.queue
            state.order.append((thread, position))
            state.positions[thread] = position + 1
    return state
