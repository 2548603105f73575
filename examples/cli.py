"""Any method on any DataModule, from a config file.

python examples/cli.py fit --config examples/cli.yaml --model.model amazon.safetensors --data.root data/office31
"""

from lightning.pytorch.cli import LightningCLI

from sfda_lightning.data import DomainDataModule
from sfda_lightning.methods import ClassifierModule

if __name__ == "__main__":
    LightningCLI(
        ClassifierModule,
        DomainDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        auto_configure_optimizers=False,  # a method builds its own, from its `optimizer` argument
    )
