import pickle

import numpy as np
import pytest

from vlfast.data.files.pickles import load_plain

MATRIX = np.arange(12).reshape(3, 4)
RECORD = {
    "rows": MATRIX.astype("f4"),
    "columns": np.asfortranarray(MATRIX, "f2"),
    "strided": MATRIX[::2, ::2],
    "big-endian": MATRIX.astype(">f8"),
    "empty": np.empty((0, 4), "u1"),
    "words": np.array(["café", "cat"]),
    "scalars": [np.float32(0.5), np.int64(-3), np.bool(True), np.str_("é")],
    "plain": {1: [b"\xff", b"", None, (2.5, "é")]},
}


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_and_arrays(protocol):
    np.testing.assert_equal(load_plain(pickle.dumps(RECORD, protocol)), RECORD)


def test_python_2_and_numpy_1():
    content = (
        b"(dS'x'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I1\nt"
        b"cnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntb"
        b"I00\nS'\\x00\\x00\\xc0?'\ntbs."
    )
    assert pickle.loads(content, encoding="latin1")["x"].tolist() == [1.5]
    assert load_plain(content)["x"].tolist() == [1.5]


@pytest.mark.parametrize("value", [print, np.zeros(2, "f4,O"), np.load, range(3)])
def test_anything_else_is_refused(value):
    with pytest.raises(pickle.UnpicklingError):
        load_plain(pickle.dumps(value))


def test_every_cut_is_refused():
    content = pickle.dumps(RECORD, 3)
    for end in range(len(content)):
        with pytest.raises(pickle.UnpicklingError):
            load_plain(content[:end])
