"""Names the method of a file of format 1 that does not name its own. It imports no torch."""

from collections.abc import Mapping

# Keys that only one method wrote, in an encoder's config.json or in metrics.json. The first counts.
MARKS = {
    "adapted_to_vcr": "vcr_bert",
    "cc": "cc",
    "vqa": "vqa",
    "vocabulary_hash": "visdial",
    "mrr": "visdial",
    "q_a": "vcr",
    "qa_r": "vcr",
}


def method_in(values: Mapping[str, object]) -> str:
    """Empty if nothing shows it."""
    marked = (method for key, method in MARKS.items() if key in values)
    return str(values.get("method") or next(marked, ""))
