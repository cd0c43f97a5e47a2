"""The papers' figures, in percent but for ranks and counts.

VisDial: Murahari et al. 2020, arXiv:1912.02379. VCR: Lin, Jain and Schwing 2019, arXiv:1910.14671.
"""

from typing import NamedTuple

import numpy as np

from vlfast.scores import Scores

Rows = dict[str, tuple[float, ...]]


class Paper(NamedTuple):
    title: str
    source: str
    units: str  # what the table counts
    metrics: tuple[str, ...]
    main: Rows
    others: Rows


VISDIAL = Paper(
    "VisDial",
    "Murahari et al. 2020, on the 2,064 dialogs of v1.0 val",
    "Dialogs",
    ("ndcg", "mrr", "r1", "r5", "r10", "mean_rank"),
    {
        "Base": (64.94, 69.10, 55.88, 85.50, 93.29, 3.25),
        "Dense CE": (75.24, 52.22, 39.92, 65.05, 80.63, 6.17),
        "Dense CE+NSP": (69.24, 65.88, 53.41, 80.92, 90.18, 4.24),
        "Language only": (57.26, 64.40, 50.30, 81.60, 90.43, 4.01),
    },
    {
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
    },
)
RANK_BY_RELEVANCE: Rows = {
    "Base": (6.47, 4.77, 4.02, 3.12, 1.95),
    "Dense CE": (14.88, 11.11, 8.49, 6.63, 3.26),
    "Dense CE+NSP": (10.79, 6.62, 4.86, 3.77, 2.21),
}

VCR = Paper(
    "VCR",
    "Lin et al. 2019, on the 26,534 questions of val",
    "Questions",
    ("q_a", "qa_r", "q_ar"),
    {
        "TAB-VCR": (69.89, 72.15, 50.62),
        "TAB-VCR without new tags": (69.51, 71.57, 50.08),
        "R2C with attributes": (68.53, 70.86, 48.64),
        "R2C": (63.8, 67.2, 43.1),
    },
    {
        "R2C with Det-BN": (64.49, 67.02, 43.61),
        "R2C++": (65.30, 67.55, 44.41),
        "R2C++ with ResNet-101": (67.55, 68.35, 46.42),
        "Base": (66.39, 69.02, 46.19),
        "Base with ResNet-101": (67.50, 69.75, 47.51),
        "TAB-VCR, unshared": (69.59, 72.25, 50.35),
        "Ablation: frozen": (66.47, 69.22, 46.45),
        "Ablation: no downsample": (65.30, 69.09, 45.57),
        "Ablation: finetune at 1": (64.57, 68.86, 44.60),
        "Ablation: finetune at 1/2": (64.26, 68.14, 44.08),
        "Ablation: finetune at 1/4": (63.11, 67.73, 42.87),
        "Ablation: finetune at 1/8": (63.51, 67.49, 43.21),
        "Test: TAB-VCR": (70.4, 71.7, 50.5),
        "Test: R2C": (65.1, 67.3, 44.0),
    },
)
# TAB-VCR's. The pairs are of the answer task and the rationale task.
QUESTION_TYPES: Rows = {
    "what": (72.30, 72.74),
    "why": (65.14, 73.02),
    "is/are/was/were": (75.17, 67.70),
    "where": (73.54, 73.09),
    "how": (60.67, 69.19),
    "do/did/does": (72.82, 65.80),
    "who/whom/whose": (86.69, 69.78),
    "will/would": (74.92, 73.29),
}
MEAN_TAGS = (2.673, 2.719, 2.566), (4.293, 4.401, 4.013)  # of all, right and wrong questions
RESPONSES_WITH_NEW_TAGS = (7.10, 10.4), (32.26, 38.93)  # of all and of correct responses

PAPERS = {"visdial": VISDIAL, "vcr": VCR}

VAL_ROUNDS = 20_640, 20_600  # all of VisDial's, and those that --long-dialogs discard leaves
VAL_IMAGES = 240212, 98879, 69538, 550190, 88394  # of these, more than it leaves out
VAL_QUESTIONS = 26_534


def on_published_split(scores: Scores | None) -> bool:
    """Whether these are of the whole val split that the paper's figures are for."""
    if not scores:
        return False
    if scores.method == "vcr":
        return len(scores) == VAL_QUESTIONS and all(n.startswith("val-") for n in scores.ids())
    return (
        len(scores) in VAL_ROUNDS
        and scores.arrays["scores"].shape[1] == 100
        and not scores.text.get("built_options")
        and bool(np.isin(VAL_IMAGES, scores.arrays["image_id"]).any())
    )
