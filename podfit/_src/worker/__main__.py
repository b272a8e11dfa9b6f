import sys
from pathlib import Path

from podfit._src.worker.main import main

main(int(sys.argv[1]), Path(sys.argv[2]))
