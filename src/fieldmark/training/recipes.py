"""Which recipe applies: a named one, or that of the weights."""

from fieldmark.errors import FieldmarkError, suggest
from fieldmark.options import normalise_name
from fieldmark.training.paper_recipes import NAMED
from fieldmark.training.recipe import Recipe

_DINOV2 = Recipe({"blocks": 2, "cached_views": 2, "epochs": 8, "lr": 2e-4, "head_lr": 1e-3})
_TRANSFORMER = Recipe({"lr": 3e-5, "head_lr": 1e-3})
_CNN = Recipe({"lr": 1e-4, "head_lr": 3e-3})
# timm's A1 to A3 weights are several times larger than torchvision's, and need larger steps.
_LARGE_WEIGHTS = Recipe({"lr": 1e-3, "head_lr": 1e-2})


def named_recipe(name: str) -> Recipe:
    key = normalise_name(name)
    if key not in NAMED:
        raise FieldmarkError(
            f"Unknown recipe '{name}'.{suggest(key, NAMED)} Recipes: {', '.join(NAMED)}."
        )
    return NAMED[key]


def recipe_for(name: str, is_transformer: bool) -> Recipe:
    """The recipe of a set of weights, by its full name."""
    if "dinov2" in name:
        return _DINOV2
    if is_transformer:
        return _TRANSFORMER
    is_a_recipe = name.partition(".")[2].startswith(("a1_", "a1h_", "a2_", "a3_"))
    return _LARGE_WEIGHTS if is_a_recipe else _CNN
