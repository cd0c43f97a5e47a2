"""What saved scores show: intervals, comparisons and the report's page. It imports no torch."""

from typing import TYPE_CHECKING

from vlfast.lazy import lazy_exports

if TYPE_CHECKING:
    from vlfast.analysis.bootstrap import compare, intervals

__all__ = ["compare", "intervals"]

__getattr__ = lazy_exports(
    __name__, compare="vlfast.analysis.bootstrap", intervals="vlfast.analysis.bootstrap"
)
