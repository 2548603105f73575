import pytest

from sfda_lightning.hardware import fast_precision


@pytest.mark.parametrize(
    ("cpu", "gpu", "arguments", "expected"),
    [
        (True, None, (), "bf16-mixed"),
        (False, None, (), "32-true"),
        (True, None, (16,), "32-true"),
        (False, True, (), "bf16-mixed"),
        (True, False, (), "32-true"),
        (False, True, (224, "cpu"), "32-true"),
        (True, False, (224, "cpu"), "bf16-mixed"),
    ],
)
def test_bf16_only_where_the_chosen_device_has_it(monkeypatch, cpu, gpu, arguments, expected):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: cpu)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu is not None)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: gpu or including_emulation)
    assert fast_precision(*arguments) == expected
