import numpy as np
import pytest
from support.data_files import small_dialogs, write_json

from vlfast.errors import InputError
from vlfast.visdial import options
from vlfast.visdial.annotations import read_dialogs
from vlfast.visdial.options import build_options


def read(tmp_path, questions, answers, rounds):
    dialogs = [
        {
            "image_id": start,
            "caption": "",
            "dialog": [{"question": q, "answer": a} for q, a in rounds[start : start + 10]],
        }
        for start in range(0, len(rounds), 10)
    ]
    content = {"data": {"questions": questions, "answers": answers, "dialogs": dialogs}}
    return read_dialogs(write_json(tmp_path / "d.json", content))


def test_options_are_true_popular_similar_and_random(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(options, "CHUNK", 700)
    # 100 topics, each asked 20 times in two wordings with its own answers; 30 common answers.
    questions = [
        f"{start} topic {t}{end}"
        for start, end in (("is", ""), ("Is", " big?"))
        for t in range(100)
    ]
    answers = [f"answer {i}" for i in range(2030)]
    rounds = [(i // 20 + 100 * (i % 2), i) for i in range(2000)]
    rounds += [(200, 2000 + i % 30) for i in range(300)]
    rounds = np.random.default_rng(0).permutation(rounds).tolist()
    given = read(tmp_path, [*questions, "what else"], answers, rounds)
    built = build_options(given)
    assert "230 of 230 dialogs have no answer_options" in capsys.readouterr().err

    assert built.options.shape == (2300, 100)
    for (_, answer), row, gt_index in zip(
        rounds, built.options.tolist(), built.gt_index, strict=True
    ):
        assert row[gt_index] == answer
        assert len(set(row)) == 100
        assert set(range(2000, 2030)) <= set(row)
        if answer < 2000:
            assert set(range(answer // 20 * 20, answer // 20 * 20 + 20)) <= set(row)
    # Within five standard deviations of uniform, position tells nothing.
    assert np.abs(np.bincount(built.gt_index, minlength=100) - 23).max() < 24
    assert np.abs((built.options >= 2000).mean(0) - 0.3).max() < 0.05
    assert np.array_equal(build_options(given).options, built.options)
    assert not np.array_equal(build_options(given, seed=1).options, built.options)


def test_few_answers_give_fewer_options_and_spellings_count_once(tmp_path):
    answers = ["yes", "no", " Yes", "maybe", "unused"]
    built = build_options(read(tmp_path, ["is it"], answers, [(0, i) for i in range(4)]))
    assert np.sort(built.options).tolist() == [[0, 1, 3], [0, 1, 3], [1, 2, 3], [0, 1, 3]]
    with pytest.raises(InputError, match="too few different answers"):
        build_options(read(tmp_path, ["is it"], answers, [(0, 0), (0, 2)]))


def test_given_options_are_kept(tmp_path):
    content = small_dialogs()
    given = read_dialogs(write_json(tmp_path / "d.json", content))
    assert build_options(given) is given
    content["data"]["dialogs"][1]["dialog"] = [{"question": 0, "answer": 3}]
    built = build_options(read_dialogs(write_json(tmp_path / "d.json", content)))
    assert built.scored_image_ids.tolist() == [11, 11, 11, 12, 13, 13, 13]
    assert np.delete(built.options, 3, 0).tolist() == [[3, 2, 1, 0]] * 6
    assert built.options[np.arange(7), built.gt_index].tolist() == [0, 1, 2, 3, 0, 1, 2]
