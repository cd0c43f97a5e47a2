"""TAB-VCR: visual commonsense reasoning."""

from typing import TYPE_CHECKING

from vlfast.lazy import lazy_exports

if TYPE_CHECKING:
    from vlfast.vcr.answerer import Answerer
    from vlfast.vcr.checkpoint import load_model
    from vlfast.vcr.tags.new_tags import find_new_tags

__all__ = ["Answerer", "find_new_tags", "load_model"]

__getattr__ = lazy_exports(
    __name__,
    Answerer="vlfast.vcr.answerer",
    find_new_tags="vlfast.vcr.tags.new_tags",
    load_model="vlfast.vcr.checkpoint",
)
