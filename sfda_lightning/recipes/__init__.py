"""Each benchmark's settings and published figures, as data."""

from sfda_lightning.recipes.recipe import Published, Recipe

__all__ = ["Published", "Recipe"]
