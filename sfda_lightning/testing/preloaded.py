"""What the fork server does once for all the processes that it starts."""

import gc

import ot  # noqa: F401

from sfda_lightning.testing import processes  # noqa: F401

gc.freeze()  # or each process spends a third of its time searching the libraries' objects for garbage
