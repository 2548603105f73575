"""What a fit needs of the user's Trainer: a length, a fresh start, and settings under which it is right."""

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.deepspeed import DeepSpeedStrategy

from sfda_lightning import internals
from sfda_lightning.hardware import strides_one_pixel
from sfda_lightning.models import Classifier

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


def begin_fit(trainer: Trainer, module: object, default_epochs: int) -> None:
    """Start from step 0 if the Trainer last fitted another `module`, and give it a length if it has none."""
    last_module, last_default = vars(trainer).get("sfda_last_fit", (module, None))
    if last_module is not module:
        internals.start_over(trainer)
    unlimited = trainer.max_steps == -1 and trainer.max_epochs in (None, -1, last_default)
    default_epochs = max(default_epochs, trainer.min_epochs or 0)
    if unlimited:
        internals.set_max_epochs(trainer, default_epochs)
    vars(trainer)["sfda_last_fit"] = module, default_epochs if unlimited else None


def refuse_unsupported(trainer: Trainer, model: Classifier) -> None:
    """Raise for settings under which a run would silently compute something else."""
    from timm.layers import BatchNormAct2d, SyncBatchNormAct

    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise ValueError(f"{type(strategy).__name__} is not supported. Use one device, 'ddp' or 'ddp_spawn'.")
    if trainer.precision not in PRECISIONS:
        raise ValueError(
            f"precision={trainer.precision!r} is not supported, because the weights, the teacher and the banks "
            f"must stay in fp32. Use one of {', '.join(PRECISIONS)}."
        )
    refuse_compiled_shells(model)
    callbacks = internals.callbacks(trainer)
    if finders := [it for it in callbacks if isinstance(it, LearningRateFinder | BatchSizeFinder)]:
        callbacks[:] = [it for it in callbacks if it not in finders]  # a Tuner leaves its own behind
        raise ValueError(
            "Lightning's Tuner (lr_find, scale_batch_size) and its finder callbacks are not supported: their trial "
            "steps run without the method's callbacks. Set the method's `lr` and the DataModule's `batch_size`."
        )
    bf16_on_cpu = trainer.precision == "bf16-mixed" and strategy.root_device.type == "cpu"
    if bf16_on_cpu and trainer.state.fn == "fit" and strides_one_pixel(model):
        raise ValueError(
            "At this input size a strided convolution gets a 1 x 1 map, for which torch's bf16 gradients on the CPU "
            "are wrong. Use precision='32-true', or larger images."
        )
    fused = any(isinstance(module, BatchNormAct2d | SyncBatchNormAct) for module in model.modules())
    if fused and internals.syncs_batch_norm(trainer):
        raise ValueError(
            "sync_batchnorm=True would drop the activations inside this backbone's BatchNorm layers. Leave it off, "
            "and pass the method `timm.layers.convert_sync_batchnorm(model)` instead."
        )


def refuse_swa(trainer: Trainer) -> None:
    if any(isinstance(callback, StochasticWeightAveraging) for callback in internals.callbacks(trainer)):
        raise ValueError(
            "StochasticWeightAveraging is not supported in adaptation: it blanks the BatchNorm statistics that the "
            "pseudo-labels and an uneven target need. Use WeightAveraging, from Lightning 2.6, instead."
        )


def refuse_compiled_shells(model: torch.nn.Module) -> None:
    if any(internals.compiled_inside(module) is not None for module in model.modules()):
        raise ValueError(
            "torch.compile(module) renames the weights, so their files would not load. Call `model.compile()` on the "
            "Classifier instead."
        )


def freeze_unused(model: Classifier) -> None:
    """Freeze the parameters that no logit depends on, such as a mask token, for which DDP would wait."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.compiler.set_stance("force_eager"):  # one probe is not worth a compilation
        logits = model.eval()(trained[0].new_zeros(2, 3, *model.preprocessing.crop_shape))
    for parameter, gradient in zip(trained, torch.autograd.grad(logits.sum(), trained, allow_unused=True), strict=True):
        parameter.requires_grad_(gradient is not None)
