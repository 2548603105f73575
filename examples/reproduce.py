"""Run a benchmark, and write its table beside the published figures. This is `sfda reproduce`: see its --help.

python examples/reproduce.py office31-small --root data/office31 --tasks amazon:webcam webcam:dslr
"""

import sys

from sfda_lightning.cli import main

if __name__ == "__main__":
    main(["reproduce", *sys.argv[1:]])
