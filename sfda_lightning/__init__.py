"""Source-free domain adaptation for image classifiers, on PyTorch Lightning.

Names are imported at their first use, so that `sfda --help` does not wait for torch.
"""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "EBPR",
    "NRC",
    "SHOT",
    "AaD",
    "AdaBN",
    "AdaContrast",
    "CRCo",
    "Classifier",
    "Consensus",
    "Method",
    "Outputs",
    "SourceModel",
    "Step",
    "Tent",
    "Views",
    "adapt",
    "check",
    "predict",
]

if TYPE_CHECKING:
    from sfda_lightning.adaptation import adapt, predict
    from sfda_lightning.checking import check
    from sfda_lightning.methods import (
        EBPR,
        NRC,
        SHOT,
        AaD,
        AdaBN,
        AdaContrast,
        Consensus,
        CRCo,
        Method,
        SourceModel,
        Tent,
    )
    from sfda_lightning.models import Classifier
    from sfda_lightning.outputs import Outputs, Step
    from sfda_lightning.views import Views
else:  # hidden from type checkers, which would take any misspelt name for one of ours

    def __getattr__(name: str) -> object:
        if name in __all__:
            parts = ("methods", "models", "outputs", "views", "adaptation", "checking")
            homes = [import_module(f".{part}", __name__) for part in parts]
            globals()[name] = next(getattr(home, name) for home in homes if hasattr(home, name))
            return globals()[name]
        if name.startswith("_") or name not in {module.name for module in pkgutil.iter_modules(__path__)}:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        part = import_module(f".{name}", __name__)
        for module in pkgutil.iter_modules(getattr(part, "__path__", [])):  # for `sfda_lightning.functional.losses`
            import_module(f".{module.name}", part.__name__)
        return part

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
