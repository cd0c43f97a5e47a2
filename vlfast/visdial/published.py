"""The figures of Murahari et al. 2020, arXiv:1912.02379, in percent but for ranks."""

import numpy as np

from vlfast.scores import Scores
from vlfast.sections import Rows

SOURCE = "Murahari et al. 2020, on the 2,064 dialogs of v1.0 val"
METRICS = "ndcg", "mrr", "r1", "r5", "r10", "mean_rank"
MAIN: Rows = {
    "Base": (64.94, 69.10, 55.88, 85.50, 93.29, 3.25),
    "Dense CE": (75.24, 52.22, 39.92, 65.05, 80.63, 6.17),
    "Dense CE+NSP": (69.24, 65.88, 53.41, 80.92, 90.18, 4.24),
    "Language only": (57.26, 64.40, 50.30, 81.60, 90.43, 4.01),
}
OTHERS: Rows = {
    "Two streams, from language only": (62.64, 67.86, 54.54, 84.34, 92.36, 3.44),
    "Two streams, from CC": (60.80, 67.13, 53.59, 84.39, 92.49, 3.44),
    "Language only: zero-shot": (11.63, 6.88, 2.63, 7.17, 11.30, 46.90),
    "Language only: heads only": (19.69, 9.81, 3.42, 10.44, 18.85, 31.38),
    "Language only: NSP": (56.17, 63.37, 49.17, 80.62, 89.42, 4.21),
    "Language only: no history": (50.54, 54.29, 38.88, 72.67, 83.09, 5.90),
    "Language only: 2 rounds": (53.69, 61.31, 46.83, 78.96, 88.15, 4.51),
    "Language only: 4 rounds": (55.10, 62.83, 48.36, 80.61, 89.57, 4.19),
    "Language only: 6 rounds": (55.69, 63.73, 49.31, 81.13, 90.06, 4.04),
    "Language only: inconsistency": (56.22, 64.13, 49.88, 81.35, 90.11, 4.01),
    "Language only: inconsistency, alternating": (57.17, 64.21, 50.04, 81.48, 90.02, 4.03),
    "Language only: NSP, inconsistency": (55.66, 63.00, 48.63, 80.61, 89.36, 4.20),
    "Language only: NSP, jumbled": (55.83, 63.08, 48.71, 80.47, 89.49, 4.19),
    "Test-std: base": (63.87, 67.50, 53.85, 84.68, 93.25, 3.32),
    "Test-std: dense CE": (74.47, 50.74, 37.95, 64.13, 80.00, 6.28),
    "Test-std: dense CE+NSP": (68.08, 63.92, 50.78, 79.53, 89.60, 4.28),
}
RANK_BY_RELEVANCE: Rows = {
    "Base": (6.47, 4.77, 4.02, 3.12, 1.95),
    "Dense CE": (14.88, 11.11, 8.49, 6.63, 3.26),
    "Dense CE+NSP": (10.79, 6.62, 4.86, 3.77, 2.21),
}

VAL_ROUNDS = 20_640, 20_600  # all of VisDial's, and those that --long-dialogs discard leaves
VAL_IMAGES = 240212, 98879, 69538, 550190, 88394  # of these, more than it leaves out


def on_published_split(scores: Scores) -> bool:
    return (
        len(scores) in VAL_ROUNDS
        and scores.arrays["scores"].shape[1] == 100
        and not scores.text.get("built_options")
        and bool(np.isin(VAL_IMAGES, scores.arrays["image_id"]).any())
    )
