"""`python -m sfda_lightning` is the command `sfda`."""

from sfda_lightning.cli import main

if __name__ == "__main__":
    main()
