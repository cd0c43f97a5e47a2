"""Saved VisDial scores of made-up dialogs."""

import numpy as np

from vlfast.visdial.results import RoundScores

ROUNDS, OPTIONS = 3, 8


def made_up(seed=0, dialogs=30, skill=1.0, labelled=True, text="answer", world=0):
    """The labels depend on `world` alone, and the scores also on `seed`. Round 2 is dense."""
    count = dialogs * ROUNDS
    truth = np.random.default_rng([world, 0]).integers(OPTIONS, size=count)
    relevance = np.random.default_rng([world, 1]).choice([0, 0.2, 0.6, 1], (dialogs, OPTIONS))
    scores = np.random.default_rng([seed, 2]).normal(size=(count, OPTIONS)).astype(np.float32)
    scores[np.arange(count), truth] += skill
    image_ids, round_ids = np.divmod(np.arange(count), ROUNDS)
    table = {
        "image_id": 100 + image_ids,
        "round_id": 1 + round_ids,
        "gt_index": truth if labelled else np.full(count, -1),
        "dense": (round_ids == 1) & labelled,
    }

    def dialog(item):
        options = [f"{text} {number}" for number in range(OPTIONS)]
        turns = [
            {"round_id": 1 + n, "question": f"{text}?", "answer": options[true], "options": options}
            for n, true in enumerate(truth.reshape(-1, ROUNDS)[item // ROUNDS])
        ]
        return {"image_id": 100 + item // ROUNDS, "caption": text, "dialog": turns}

    return RoundScores.of(scores, table, relevance[: dialogs * labelled], dialog)


def saved(folder, scores):
    folder.mkdir(parents=True, exist_ok=True)
    scores.save(folder / "scores.npz")
    return folder
