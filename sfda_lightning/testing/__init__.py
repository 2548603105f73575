"""A pytest suite that checks a method under any Trainer. Subclass `MethodSuite` in a test file and set `method`."""

import pytest

pytest.register_assert_rewrite("sfda_lightning.testing.suite", "sfda_lightning.testing.processes")

from sfda_lightning.testing.suite import MethodSuite  # noqa: E402

__all__ = ["MethodSuite"]
