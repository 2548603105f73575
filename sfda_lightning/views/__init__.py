"""The test, weak and strong views of a batch, drawn per image and made on the batch's device."""

from sfda_lightning.views.views import Views, per_image

__all__ = ["Views", "per_image"]
