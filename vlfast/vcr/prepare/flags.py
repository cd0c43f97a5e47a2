"""The flags of `python -m vlfast.shard vcr`. Each field is one, and its docstring is the help."""

from dataclasses import dataclass, fields
from pathlib import Path

from vlfast.data.sources import DEFAULT_DETECTOR
from vlfast.errors import InputError, flag
from vlfast.vcr.cnn.config import DEFAULT_RESNET

NEEDS = {  # of several, any one will do
    "new_tag_features": "attribute_features",
    "feature_source": "attribute_features",
    "detections": "new_tag_features",
    "tag_pickles": "new_tag_features",
    "object_vocab": "detections",
    "average_detections": "detections",
    "relaxed_matching": "object_vocab images",
    "answer_embeddings": "rationale_embeddings",
    "rationale_embeddings": "answer_embeddings",
    "device": "bert images",
    **dict.fromkeys(["resnet_weights", "store_images", "no_new_tags"], "images"),
    **dict.fromkeys(["detector", "min_score"], "images"),
}
EXCLUDES = {
    ("images", "attribute_features"): "each supplies the features",
    **{
        ("no_new_tags", name): "that is for finding new tags"
        for name in ("detector", "min_score", "relaxed_matching")
    },
    ("bert", "answer_embeddings"): "each supplies the embeddings",
    ("bert", "text_encoder"): "the BERT brings its own tokenizer",
    ("tag_pickles", "object_vocab"): "the pickles hold the tags that the vocabulary is for finding",
    ("distinct_names", "answer_embeddings"): "the released embeddings have their names in them",
}


@dataclass(frozen=True)
class VcrInputs:
    annotations: Path
    """The split's jsonl file, plain or gzipped. Without labels it makes a test split."""
    split: str
    """The name to store it under. Training reads train and val."""
    out: Path
    """The data set's folder, which gets one subfolder a split."""
    images: Path | None = None
    """The folder vcr1images, with each image's JSON file: computes features and new tags from
    the images, in place of the released files."""
    resnet_weights: str = DEFAULT_RESNET
    """The frozen ResNet-50 or ResNet-101 for --images: a timm model on the Hugging Face hub, its
    folder, or torchvision's file."""
    store_images: bool = False
    """Also stores the resized images, boxes and masks, for the variants that train layer4."""
    detector: str = DEFAULT_DETECTOR
    """The Hugging Face model, or the folder, that finds what new tags point to in --images."""
    min_score: float = 0.5
    """The confidence that a detection needs."""
    no_new_tags: bool = False
    """Skips the detector. Base, Finetune and R2C read no new tags."""
    attribute_features: Path | None = None
    """attribute_features_SPLIT.h5: the whole image and VCR's objects."""
    new_tag_features: Path | None = None
    """new_tag_features_SPLIT.h5: the detections. Without it the split has no new tags."""
    detections: Path | None = None
    """new_tag_features_light_weight_SPLIT.tsv: the class of each detection."""
    object_vocab: Path | None = None
    """objects_vocab.txt, which names those classes. With it, the new tags are found afresh."""
    tag_pickles: Path | None = None
    """The folder SPLIT_pickles_first_sense_match: the released new tags."""
    bert: str | None = None
    """Computes the embeddings with this run of vcr_bert, or Hugging Face model or folder. With
    no embeddings at all, the split serves vcr_bert alone."""
    device: str | None = None
    """Where --bert and --images run: cpu, cuda or cuda:N. By default a GPU if there is one."""
    answer_embeddings: Path | None = None
    """bert_da_answer_SPLIT.h5, in place of --bert."""
    rationale_embeddings: Path | None = None
    """bert_da_rationale_SPLIT.h5, in place of --bert."""
    feature_source: str | None = None
    """A name for the detector that made the features, if not visual-genome."""
    average_detections: bool = False
    """Gives a new tag the mean of its label's detections. The released features already do."""
    relaxed_matching: bool = False
    """Lets dogs match dog, and labels with spaces match, as the released tags do not."""
    distinct_names: bool = False
    """Names a response's people after the query's, where the released code reuses the names."""
    text_encoder: str | None = None
    """Without --bert, the Hugging Face model or folder whose tokenizer to use. By default
    BERT-base uncased."""
    overwrite: bool = False
    """Replace the split if it exists, once the new one is complete."""

    def __post_init__(self) -> None:
        given = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        for name, needed in NEEDS.items():
            if name in given and given.isdisjoint(needed.split()):
                flags = " or ".join(map(flag, needed.split()))
                raise InputError(f"{flag(name)} needs {flags}. Give both or neither.")
        for (one, other), reason in EXCLUDES.items():
            if {one, other} <= given:
                raise InputError(f"Give {flag(one)} or {flag(other)}, not both: {reason}.")
        if self.new_tag_features and not (self.tag_pickles or self.object_vocab):
            raise InputError(
                "--new-tag-features needs the tags that point to them. Give --detections and "
                "--object-vocab to find them, or --tag-pickles."
            )
        if not 0 <= self.min_score <= 1:
            raise InputError(f"--min-score must be between 0 and 1, not {self.min_score}.")

    @property
    def detections_journal(self) -> Path:
        """Holds the detections until the split is complete."""
        return self.out / f".{self.split}.detections"
