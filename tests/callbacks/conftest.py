import pytest

from sfda_lightning import SHOT
from tests.methods import tiny


@pytest.fixture(scope="module")
def method():
    """A method in a closed set, after one step, for callbacks to refresh against."""
    return tiny.fit(tiny.build(SHOT))
