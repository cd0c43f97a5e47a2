import pytest
import torch
from torch.nn import functional

from vlfast.engine.device import quantised_format
from vlfast.errors import InputError
from vlfast.ops import frozen
from vlfast.ops.linear import linear
from vlfast.ops.quantised import quantise, quantise_weight, quantised_reference
from vlfast.recipes import RECIPES
from vlfast.vcr.model import Config, TabVcr
from vlfast.visdial import Ranker

FORMATS = [torch.int8, torch.float8_e4m3fn]


def layer(rows, width, out, dtype=torch.float32):
    torch.manual_seed(rows)
    tensors = torch.randn(rows, width), torch.randn(out, width) / width**0.5, torch.randn(out)
    return [tensor.to(dtype) for tensor in tensors]


def error(got, want):
    return float((got.double() - want).norm() / want.norm())


@pytest.mark.parametrize("width", [7, 24, 384])
@pytest.mark.parametrize(
    ("format", "bound", "powers"), [(FORMATS[0], 0.015, (-6, 6)), (FORMATS[1], 0.05, (-1, 2))]
)
def test_the_definition_errs_as_its_format_does(format, bound, powers, width):
    x, weight, _ = layer(50, width, 40)
    x *= torch.logspace(*powers, 50)[:, None]
    got, want = quantised_reference(*quantise_weight(weight, format), x, None, False), x @ weight.T
    sizes = want.norm(dim=1, keepdim=True)
    assert bound / 10 < error(got / sizes, want / sizes) < bound


@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_zeros_give_the_bias_and_nan_stays_in_its_row(format):
    x, weight, bias = layer(3, 32, 8)
    x[0], x[1, 5] = 0, torch.nan
    got = quantised_reference(*quantise_weight(weight, format), x, bias, False)
    assert torch.equal(got[0], bias)
    assert got[1].isnan().all()
    assert got[2].isfinite().all()


def test_an_outlying_column_leaves_levels_for_the_rest():
    x, weight, _ = layer(64, 768, 64)
    x[:, 308], weight[:, 308] = 60, 0
    got = quantised_reference(*quantise(weight, torch.int8), x, None, False)
    step = x[0, 308] / 127
    assert error(got, x @ weight.T) < error((x / step).round() * step @ weight.T, x @ weight.T) / 3


@torch.no_grad()
@pytest.mark.parametrize("format", [None, torch.int8])
def test_a_frozen_weight_follows_a_change(format):
    x, weight, bias = layer(9, 64, 48)
    frozen.freeze(weight, format)
    for part in slice(None), slice(16), slice(16, None), slice(16):
        want = functional.linear(x, weight[part], bias[part])
        assert error(linear(x, weight, bias, part=part)[0], want) < 0.02
        weight.neg_()


def test_a_ranker_scores_in_int8(tiny):
    rankers = [Ranker.from_checkpoint(tiny, None, "cpu", name) for name in ("float32", "int8")]
    torch.manual_seed(0)
    image = torch.rand(5, rankers[0].model.config.v_feature_size), torch.rand(5, 5).sort().values
    options = [[7 + i, 9, 3] for i in range(8)]
    exact, got = (one.score_tokens([2, 8, 9, 3], [0] * 4, options, *image) for one in rankers)
    assert 0 < error(got, exact) < 0.05


def test_int8_is_refused_where_it_does_not_apply(tiny):
    recipe = RECIPES["visdial_base"]()
    with pytest.raises(InputError, match="for scoring"):
        type(recipe)(**vars(recipe) | {"precision": "int8"})
    with pytest.raises(InputError, match="--device cpu"):
        quantised_format("int8", torch.device("cuda"))
    with pytest.raises(InputError, match="only the BERT models"):
        TabVcr(Config(hidden=4), 0, 0).compute_in(torch.float32, torch.int8)
    with pytest.raises(InputError, match="not 'fp16'"):
        Ranker.from_checkpoint(tiny, precision="fp16")
