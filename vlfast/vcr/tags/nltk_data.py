"""Finds NLTK's data, and fetches it on first use."""

import io
from typing import Any

from vlfast.console import say
from vlfast.errors import InputError

TAGGER = "taggers/averaged_perceptron_tagger_eng/"
WORDNET = "corpora/wordnet/"


def installed(package: str) -> Any:
    """NLTK's pointer to the package's folder, which may be in a zip file, or None."""
    import nltk  # takes a second

    try:
        return nltk.data.find(package)
    except LookupError:
        return None


def require(package: str) -> Any:
    import nltk

    if (folder := installed(package)) is not None:
        return folder
    name, said = package.split("/")[1], io.StringIO()
    say(f"Fetching NLTK's {name}, once.")
    try:
        nltk.download(name, quiet=True, raise_on_error=True, print_error_to=said)
    except (ValueError, OSError) as error:
        said = io.StringIO(str(error))
    if (folder := installed(package)) is not None:
        return folder
    raise InputError(
        f"Finding new tags needs NLTK's {name}, which is not installed and could not be fetched. "
        "On a machine with a network, run `python -m nltk.downloader -d nltk_data wordnet "
        "averaged_perceptron_tagger_eng`, copy the folder nltk_data here, and set NLTK_DATA to "
        f"its path. NLTK said: {said.getvalue().strip() or 'nothing'}"
    )
