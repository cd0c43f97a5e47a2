"""The rankings of a file's rows. It is read twice: a bad row should not wait for its turn."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vlfast.console import progress, say
from vlfast.data.features.stored import ImageFeatures
from vlfast.data.rows.images import FeatureIds, image_name
from vlfast.data.rows.reader import read_rows
from vlfast.data.rows.row import Row
from vlfast.data.sources import Extractor, source_identity
from vlfast.errors import InputError
from vlfast.models.examples import Image
from vlfast.visdial.given_images import GivenImages, Recent
from vlfast.visdial.questions import Ranked
from vlfast.visdial.ranker import Ranker


def predict(
    ranker: Ranker,
    path: Path,
    columns: Sequence[str],
    features: Sequence[Path],
    feature_source: str | None,
    images: Sequence[Path],
) -> Iterator[tuple[str | int, list[Ranked]]]:
    """Each row's id and ranking, in order. The arguments are the command's flags."""
    given, count = ranker.images, 0

    def checked() -> Iterator[Row]:
        nonlocal count
        for row in read_rows(path, columns, labels=False):
            count += 1
            yield row

    find: Callable[[Row], Image | Path] | None = None
    if not given.needed:
        if features or images:
            say("This is a language-only model, so the images are not read.")
        deque(checked(), 0)
    elif features:
        find = _stored(given, checked(), features, feature_source)
    elif images:
        find = _pictures(given, checked(), images)
    else:
        flags = "--images" if Extractor.parse(given.source) else "--features"
        raise InputError(f"The model reads {given.source} features of each image. Give {flags}.")

    ids: deque[str | int] = deque()

    def rows() -> Iterator[Row]:
        for row in read_rows(path, columns, labels=False):
            ids.append(row.id)
            yield replace(row, image=find(row)) if find else row

    with progress("predict", count, "rows") as advance:
        for ranking in ranker.rank_many(rows()):
            yield ids.popleft(), ranking
            advance()


def _stored(
    given: GivenImages, rows: Iterator[Row], paths: Sequence[Path], source: str | None
) -> Callable[[Row], Image]:
    """The rows settle the order of the reads, so worker processes can make them ahead."""
    feature_id, seen, reads = FeatureIds(), Recent[bool](), []
    for row in rows:
        if not seen.get(image_id := feature_id(row)):
            seen.put(image_id, True)
            reads.append(image_id)
    stored = ImageFeatures(paths, reads, source)
    found, width = stored.feature_source, stored.read(0)["features"].shape[1]
    if (source_identity(found), width) != (source_identity(given.source), given.width):
        raise InputError(
            f"--features holds {found} features ({width} wide), but the model was trained on "
            f"{given.source} features ({given.width} wide). Give the features that it was trained "
            "on, with the same --feature-source."
        )
    coming, recent = zip(reads, stored, strict=True), Recent[Image]()

    def find(row: Row) -> Image:
        if image := recent.get(image_id := feature_id(row)):
            return image
        expected, members = next(coming, (None, {}))
        if expected != image_id:
            raise InputError(f"{row.where} changed while it was being read. Repeat the command.")
        return recent.put(image_id, given.limited(members["features"], members["boxes"]))

    return find


def _pictures(
    given: GivenImages, rows: Iterator[Row], folders: Sequence[Path]
) -> Callable[[Row], Path]:
    from vlfast.vision.images import Pictures

    given.extraction  # noqa: B018 - a model that cannot read pictures says so first
    pictures = Pictures(folders)

    def find(row: Row) -> Path:
        name = image_name(row)
        try:
            return pictures.find(name)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None

    deque(map(find, rows), 0)
    return find
