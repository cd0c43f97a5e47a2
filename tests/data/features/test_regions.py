from dataclasses import replace

import numpy as np
import pytest
from benchmarks.fake_features import random_regions
from safetensors.numpy import load_file

from vlfast.data.features.regions import Regions, half_precision, region_rows, to_half
from vlfast.errors import InputError


@pytest.mark.parametrize("image", "012")
def test_rows_match_the_released_code(golden, image):
    tensors = load_file(golden / "regions.safetensors")
    size, boxes, features, classes = (
        tensors[f"{image}.in.{name}"] for name in ("image_wh", "boxes", "features", "cls_prob")
    )
    rows = region_rows(Regions(features, boxes, *size, classes))
    assert len(rows.features) == 1 + len(features)
    kept = int(tensors[f"{image}.out.mask"].sum())
    for name, actual in (
        ("features", rows.features),
        ("boxes", rows.boxes),
        ("targets", rows.classes),
    ):
        assert actual.dtype == np.float32
        expected = tensors[f"{image}.out.{name}"]
        np.testing.assert_allclose(actual[:kept], expected[:kept], rtol=1e-6, atol=1e-7)


def test_lists_of_integers():
    rows = region_rows(Regions([[1, 2], [3, 6]], [[0, 0, 50, 10], [50, 10, 100, 40]], 100, 40))
    assert rows.features.tolist() == [[2, 4], [1, 2], [3, 6]]
    assert rows.boxes.tolist() == [
        [0, 0, 1, 1, 1],
        [0, 0, 0.5, 0.25, 0.125],
        [0.5, 0.25, 1, 1, 0.375],
    ]
    assert rows.classes is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": np.ones(8)}, r"features have shape \[8\]"),
        ({"features": np.ones((0, 8))}, "at least one region"),
        ({"features": np.full((3, 8), np.nan)}, "features hold NaN"),
        ({"features": np.full((3, 8), 1e300)}, "features hold NaN or infinity"),
        ({"features": [[1], [2, 3], [4]]}, "not numbers"),
        ({"boxes": np.ones((3, 5))}, r"\[3, 4\]"),
        ({"boxes": np.ones((2, 4))}, r"\[3, 4\]"),
        ({"classes": np.ones((2, 4))}, "classes have shape"),
        ({"boxes": None}, "no boxes"),
        ({"width": None}, "size is None by 480"),
        ({"width": 0}, "size is 0 by 480"),
        ({"height": np.inf}, "infinity"),
    ],
)
def test_bad_regions(change, message):
    with pytest.raises(InputError, match=message):
        region_rows(replace(random_regions(0), **change))


def test_the_sources_name_decides_how_regions_are_placed():
    regions = Regions([[1], [2]], [[0, 0, 50, 10], [50, 10, 100, 40]], 640, 480)
    assert region_rows(regions, "mine+no-boxes").boxes.tolist() == [[0, 0, 1, 1, 1]] * 3
    assert region_rows(regions, "mine+no-sizes").boxes[2].tolist() == [0.5, 0.25, 1, 1, 0.375]


def test_half_precision_rounds_as_numpy_does():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.stack([ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)], 1)
    rows = region_rows(Regions(values.T), "mine+no-boxes")
    assert half_precision(rows)["features"].tobytes() == rows.features.astype("f2").tobytes()


def test_to_half_agrees_with_numpy_on_any_bits():
    bits = np.random.default_rng(0).integers(2**32, size=(1000, 301), dtype=np.uint32)
    edges = np.float32([0, -0.0, 65504, 65519.996, 65520, np.inf, -np.inf, np.nan, 2**-25, 1e-45])
    for values in bits.view(np.float32).T, edges:
        with np.errstate(over="ignore", invalid="ignore"):
            expected = values.astype(np.float16)
        halves, finite = to_half(values), np.isfinite(expected)
        assert (np.isfinite(halves) == finite).all()
        assert halves[finite].tobytes() == expected[finite].tobytes()
