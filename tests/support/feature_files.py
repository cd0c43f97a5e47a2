"""Each layout of features that another project writes, and what a reader should find in it."""

from collections import OrderedDict
from functools import partial

from benchmarks.fake_features import (
    bottom_up_npz,
    mmf_lmdb,
    mmf_npy,
    multi_task_lmdb,
    multi_task_npy,
    starter_h5,
    tsv_parts,
    vilbert_lmdb,
)

ALL, PLACED = {"boxes", "sizes", "classes"}, {"boxes", "sizes"}
# A layout's writer, what it holds beside features, and whether it implies Visual Genome.
LAYOUTS = {
    "tsv-parts": (tsv_parts, ALL, True),
    "vilbert-lmdb": (vilbert_lmdb, ALL, True),
    "vilbert-lmdb-python3.6": (partial(vilbert_lmdb, kind=OrderedDict, protocol=2), ALL, True),
    "multi-task-lmdb": (multi_task_lmdb, PLACED, False),
    "mmf-lmdb": (mmf_lmdb, ALL, False),
    "mmf-npy": (mmf_npy, ALL, False),
    "bare-npy": (partial(mmf_npy, with_info=False), set(), False),
    "multi-task-npy": (multi_task_npy, ALL, False),
    "bottom-up-npz": (bottom_up_npz, PLACED, False),
    "openvqa-npz": (partial(bottom_up_npz, transposed=True), PLACED, False),
    "starter-h5": (starter_h5, set(), False),
    "extractor-h5": (
        partial(starter_h5, ids="image_ids", id_type="f4", holds={"boxes"}),
        {"boxes"},
        False,
    ),
    "vilbert-h5": (partial(starter_h5, ids="image_ids", id_type="S64", holds=ALL), ALL, False),
}
