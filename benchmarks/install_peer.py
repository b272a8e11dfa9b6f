"""Make an environment that holds MaxText and podfit on one jax. Run it with Python 3.12.

Usage: install_peer.py FOLDER
"""

import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

MAXTEXT = "maxtext==0.2.5"
PINS = ["jax[cuda13]==0.11.1", "jaxlib==0.11.1", "flax==0.12.9", "tokamax==0.0.14", "orbax-checkpoint==0.12.4"]


def main(folder: Path) -> None:
    venv.create(folder, with_pip=True)
    python, checkout = folder / "bin" / "python", Path(__file__).parents[1]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", "uv", MAXTEXT], check=True)
    (maxtext,) = metadata.distributions(name="maxtext", path=list(map(str, folder.glob("lib/*/site-packages"))))
    # MaxText lists what it imports under its `tpu` extra. These benchmarks are for GPUs, so libtpu stays out.
    needs = [
        line.removesuffix("; extra == 'tpu'")
        for line in maxtext.requires or ()
        if line.endswith("; extra == 'tpu'") and not line.startswith("libtpu")
    ]
    install = [python, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
    subprocess.run([*install, "--resolution=lowest-direct", MAXTEXT, *PINS, *needs], check=True)
    subprocess.run([*install, "--editable", checkout, *PINS], check=True)
    subprocess.run([python, "-m", "compileall", "-q", checkout / "podfit"], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
