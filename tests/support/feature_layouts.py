"""The same regions, written and read in every layout."""

import itertools
from dataclasses import replace

from benchmarks.fake_features import random_regions

from support.feature_files import LAYOUTS
from vlfast.data.features.stored import ImageFeatures

SPELLINGS = ["{}", "{:012d}", "COCO_train2014_{:012d}", "VisualDialog_val2018_{:012d}"]
COUNTS = {581929: 10, 9: 100, 123: 37, 4000: 36, 77: 11}  # regions, by image id
IMAGES = {i: replace(random_regions(i, n, 8, 5), width=400 + n) for i, n in COUNTS.items()}
NAMED = {s.format(i): IMAGES[i] for s, i in zip(itertools.cycle(SPELLINGS), IMAGES)}
IDS = sorted(IMAGES)


def write(layout, folder, images=NAMED):
    folder.mkdir(exist_ok=True)
    return LAYOUTS[layout][0](folder, images)


def read(paths, ids=IDS, source="mine"):
    return list(ImageFeatures(paths, ids, source))
