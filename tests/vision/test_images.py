"""Finding image files, and decoding them as a viewer shows them."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.vision_helpers import picture, write_images

from vlfast.errors import InputError
from vlfast.vision.images import find_images, load_image

COLOUR = picture(0)
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(16)
DEEP = np.asarray(GREY).astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "saved", "shown"),
    [
        ("grey.png", GREY, GREY),
        ("grey_alpha.png", GREY.convert("LA"), GREY),
        ("16_bit.png", Image.fromarray(DEEP), GREY),
        ("16_bit_big_endian.tif", Image.fromarray(DEEP.astype(">u2")), GREY),
        ("bilevel.png", GREY.convert("1"), GREY.convert("1")),
        ("palette.png", PALETTE, PALETTE),
        ("palette.gif", PALETTE, PALETTE),
        ("cmyk.tif", COLOUR.convert("CMYK"), COLOUR),
        ("rgba.png", COLOUR.convert("RGBA"), COLOUR),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_rgb(name, saved, shown, tmp_path):
    saved.save(tmp_path / name)
    misnamed = shutil.copy(tmp_path / name, tmp_path / "café.jpg")  # as one of COCO's is
    for path in tmp_path / name, misnamed:
        np.testing.assert_array_equal(
            load_image(path), np.asarray(shown.convert("RGB")), strict=True
        )


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    COLOUR.convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(load_image(tmp_path / "a.jpg").astype(int), COLOUR, atol=3)


def test_what_is_transparent_is_white(tmp_path):
    alpha = np.full((48, 64, 1), 255, np.uint8)
    alpha[:10] = 0
    Image.fromarray(np.dstack([COLOUR, alpha])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(load_image(tmp_path / "a.png"), np.where(alpha, COLOUR, 255))
    PALETTE.save(tmp_path / "b.png", transparency=3)
    expected = np.where(np.asarray(PALETTE)[..., None] == 3, 255, PALETTE.convert("RGB"))
    np.testing.assert_array_equal(load_image(tmp_path / "b.png"), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_turns_the_image_upright(orientation, turns, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    Image.fromarray(np.rot90(COLOUR, turns)).save(path, exif=exif, **options)
    np.testing.assert_allclose(load_image(path).astype(int), COLOUR, atol=4 if options else 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tif"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    path = tmp_path / f"7.{suffix}"
    COLOUR.save(path)
    whole = path.read_bytes()
    for content in b"", b"<html>Not found</html>", whole[:30], whole[: len(whole) // 2]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"7\.{suffix}.*Replace it"):
            load_image(path)


def test_pixels_of_unknown_range_are_refused(tmp_path):
    GREY.convert("F").save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif.*32 bits"):
        load_image(tmp_path / "a.tif")


def test_images_are_found_by_id_across_folders(tmp_path):
    one, two = tmp_path / "train2014", tmp_path / "données"
    paths = write_images(one, [1, 2])
    (two / "deep").mkdir(parents=True)
    for name in "3.PNG", "deep/VisualDialog_val2018_000000000004.jpeg":
        paths.append(two / name)
        COLOUR.save(paths[-1])
    for name in "._COCO_train2014_000000000001.jpg", "cover.jpg", "2.txt":
        (two / name).write_text("something else")
    shutil.copy(paths[0], two / "1.jpg")
    (two / "deep" / "circle").symlink_to(two)
    assert find_images([one, two, one], [4, 3, 2, 1]) == dict(enumerate(paths, 1))

    with pytest.raises(InputError, match=r"2 of 3 images are not in.*ids: 3, 9\."):
        find_images([one], [1, 3, 9])
    with pytest.raises(InputError, match="absent is not a folder"):
        find_images([one, tmp_path / "absent"], [1])
    COLOUR.save(two / "2.jpg")
    assert find_images([one, two], [1]) == {1: paths[0]}
    with pytest.raises(InputError, match=r"Image 2 could be .*02\.jpg or .*/2\.jpg"):
        find_images([one, two], [2])
