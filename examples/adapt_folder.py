"""Adapt an image classifier to a folder of unlabelled photos. This is `sfda adapt`: see its --help.

python examples/adapt_folder.py model.safetensors photos/ --out adapted/
"""

import sys

from sfda_lightning.cli import main

if __name__ == "__main__":
    main(["adapt", *sys.argv[1:]])
