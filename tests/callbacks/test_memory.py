import platform
import resource
from contextlib import suppress

import pytest
import torch

from sfda_lightning import SHOT
from sfda_lightning.callbacks import MemoryReuse
from sfda_lightning.testing.toys import AfterStep, quiet_trainer, toy_data, toy_model

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned.")


def faults_again():
    """Whether a large tensor faults its pages in, when others of its size have just been freed."""
    faults = []
    for _ in range(12):  # aligned blocks leave gaps, so the first few take new memory
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        torch.ones(2**24)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    return min(faults) > 10


def test_a_fit_reuses_freed_memory():
    seen = []
    callbacks = [AfterStep(lambda _: seen.append(faults_again()))]
    quiet_trainer(max_steps=1, callbacks=callbacks).fit(SHOT(toy_model()), toy_data())
    assert seen == [False]


@pytest.mark.parametrize(("enabled", "expected"), [(True, [True, False]), (False, [])])
@pytest.mark.parametrize("fails", [False, True])
def test_the_allocator_is_put_back_however_the_fit_ends(monkeypatch, enabled, expected, fails):
    calls = []
    monkeypatch.setattr("sfda_lightning.fit.memory.keep_freed_memory", calls.append)
    callbacks = [MemoryReuse(enabled), AfterStep(lambda _: 1 / (not fails))]
    with suppress(ZeroDivisionError):
        quiet_trainer(max_steps=1, callbacks=callbacks).fit(SHOT(toy_model()), toy_data())
    assert calls == expected
