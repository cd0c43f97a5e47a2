"""The figures of Lin, Jain and Schwing 2019, arXiv:1910.14671, in percent but for counts."""

from vlfast.scores import Scores
from vlfast.sections import Rows

SOURCE = "Lin et al. 2019, on the 26,534 questions of val"
METRICS = "q_a", "qa_r", "q_ar"
MAIN: Rows = {
    "TAB-VCR": (69.89, 72.15, 50.62),
    "TAB-VCR without new tags": (69.51, 71.57, 50.08),
    "R2C with attributes": (68.53, 70.86, 48.64),
    "R2C": (63.8, 67.2, 43.1),
}
OTHERS: Rows = {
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
}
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

VAL_QUESTIONS = 26_534


def on_published_split(scores: Scores) -> bool:
    return len(scores) == VAL_QUESTIONS and all(n.startswith("val-") for n in scores.ids())
