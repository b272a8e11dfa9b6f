"""The kernel checker beside JAX's `detect_races` on mutants, and beside SPIN on time."""

import argparse
import collections
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from measure import medians, run, table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from kernel_checks import of_mutant, result
from kernel_mutants import COLLECTIVES, KERNELS, MUTANTS, original

MODEL = "-m llama3.1-8b -t v6e-16 per_device_batch_size=2 max_target_length=8192"
PODFIT = Path(sys.executable).with_name("podfit")
DEVICES = 5
HANG_SECONDS = 45
SPIN_SECONDS = 120


def interpret(number: int) -> None:
    traced = MUTANTS[number].build()(jax.devices()[:DEVICES], pltpu.InterpretParams(detect_races=True))
    inputs = [np.ones(each.shape, each.dtype) for each in traced.jaxpr.in_avals]
    jax.block_until_ready(traced.lower().compile()(*inputs))


def by_jax(number: int) -> str:
    """In a process of its own, since the interpreter hangs on a deadlock."""
    command = [sys.executable, "-u", __file__, "--interpret", str(number)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=HANG_SECONDS, check=False)
    except subprocess.TimeoutExpired as hung:
        return "race" if b"RACE DETECTED" in (hung.stdout or b"") else "hang"
    return "race" if b"RACE DETECTED" in done.stdout else "error" if done.returncode else "nothing"


def mutants() -> str:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for number, mutant in enumerate(MUTANTS):
        outcomes = ["all", of_mutant(mutant, DEVICES).verdict, by_jax(number)]
        for kind in ["harmless"] if mutant.harmless else [mutant.kind, "all faulty"]:
            counts[kind].update(outcomes)
    kinds = [*(kind for kind in counts if kind not in ("all faulty", "harmless")), "all faulty", "harmless"]
    columns = ("all", "refuted", "race", "error", "hang", "nothing")
    rows = [[kind, *(str(counts[kind][column]) for column in columns)] for kind in kinds]
    return table(["Edit", "Mutants", "podfit refutes", "JAX: a race", "an error", "hangs", "nothing"], rows)


def beside_spin() -> str:
    rows = []
    for name in KERNELS:
        row = [f"`{name}`"]
        for devices in range(2, 6):
            traced = original(name).build()(jax.devices()[:devices])
            started = time.perf_counter()
            assert result(traced).verdict == "verified"
            ours = time.perf_counter() - started
            spin = result(traced, spin=True, budget_seconds=SPIN_SECONDS).spin
            theirs = (
                f"{spin.seconds:.1f} s ({spin.seconds / ours:,.0f}×)" if spin.verdict == "verified" else spin.verdict
            )
            row.append(f"{ours * 1000:.0f} ms, {theirs}")
        rows.append(row)
    return table(["Kernel", *(f"{devices} devices" for devices in range(2, 6))], rows)


def large() -> str:
    commands = {
        "`ring_all_gather` on `v5e-256`": ["--program", f"{COLLECTIVES}:ring_all_gather", "-t", "v5e-256"],
        "`llama3.1-8b` on `v6e-16`, sequence 8192": MODEL.split(),
    }
    runs = medians(3, *(lambda words=words: run([PODFIT, "kernels", *words]) for words in commands.values()))
    return table(
        ["`podfit kernels` on", "Time"],
        [[name, f"{it.seconds:.1f} s"] for name, it in zip(commands, runs, strict=True)],
    )


def main() -> None:
    parts = {"mutants": mutants, "spin": beside_spin, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--interpret", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    if arguments.interpret is not None:
        return interpret(arguments.interpret)
    for name in arguments.parts:
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
