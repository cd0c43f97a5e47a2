"""Every named experiment. A variant names only its difference."""

from collections.abc import Callable

from vlfast.engine.settings import Training
from vlfast.recipes import pretrain, vcr, visdial
from vlfast.recipes.pretrain import *  # noqa: F403
from vlfast.recipes.vcr import *  # noqa: F403
from vlfast.recipes.visdial import *  # noqa: F403

RECIPES: dict[str, Callable[[], Training]] = {
    name: getattr(family, name) for family in (visdial, pretrain, vcr) for name in family.__all__
}
