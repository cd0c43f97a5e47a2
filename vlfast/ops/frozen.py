"""Weights that only score, each prepared for its products when it is first used."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vlfast.ops import dispatch, fp8, int8_cpu, products
from vlfast.ops.quantised import Product, quantise_weight, quantised_product


@dataclass
class _Frozen:
    format: torch.dtype | None
    made_from: tuple[object, ...] = ()
    products: dict[tuple[int, int, int], Product | None] = field(default_factory=dict)


_FROZEN = WeakIdKeyDictionary()


def freeze(weight: Tensor, format: torch.dtype | None = None) -> None:
    """Lets `linear` keep a copy of `weight` for scoring: rounded to `format`, if there is one."""
    _FROZEN[weight] = _Frozen(format)


def format_of(weight: Tensor) -> torch.dtype | None:
    frozen = _FROZEN.get(weight)
    return frozen and frozen.format


def product(weight: Tensor, part: slice) -> Product | None:
    """The product with these rows of a frozen weight, unless there is nothing to prepare."""
    frozen: _Frozen | None = _FROZEN.get(weight)
    if frozen is None:
        return None
    version = 0 if weight.is_inference() else weight._version
    source = weight.device, weight.data_ptr(), version, dispatch.switched_off("linear")
    if frozen.made_from != source:
        frozen.products, frozen.made_from = {}, source
    made, key = frozen.products, part.indices(len(weight))  # another thread may replace the dict
    if key not in made:
        made[key] = _prepare(weight.detach()[part], frozen.format)
    return made[key]


def _prepare(weight: Tensor, format: torch.dtype | None) -> Product | None:
    on_cpu = not dispatch.on_gpu(weight) and weight.dtype in products.DTYPES
    if format is None:
        packs = on_cpu and dispatch.use_kernel("linear", weight)
        return products.packed_product(weight) if packs else None
    fused = on_cpu and format == torch.int8
    if fused and dispatch.use_kernel("linear", weight, int8_cpu.obstacle(weight)):
        return int8_cpu.int8_product(weight)
    fused = weight.is_cuda and format == fp8.FORMAT
    if fused and dispatch.use_kernel("linear", weight, fp8.obstacle(weight)):
        return fp8.Product(*quantise_weight(weight, format))
    return quantised_product(weight, format)
