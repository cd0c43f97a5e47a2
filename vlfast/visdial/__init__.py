"""VisDial-BERT: ranks the candidate answers of a round of visual dialog."""

from typing import TYPE_CHECKING

from vlfast.lazy import lazy_exports

if TYPE_CHECKING:
    from vlfast.data.features.regions import Regions
    from vlfast.visdial.ranker import Ranker

__all__ = ["Ranker", "Regions"]

__getattr__ = lazy_exports(
    __name__, Ranker="vlfast.visdial.ranker", Regions="vlfast.data.features.regions"
)
