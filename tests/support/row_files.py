"""Flat rows, and the files that users keep them in."""

import csv
import json

import numpy as np
import pyarrow
from pyarrow import parquet

from support.helpers import WORDS


def random_rows(count=14, seed=0, most=7, images=6):
    """Of 2 to `most` options each, about the images of `write_split`, in no order."""
    rng = np.random.default_rng(seed)

    def sentence(longest):
        return " ".join(rng.choice(WORDS, 1 + rng.integers(longest)))

    rows = []
    for number in range(count):
        options = [f"{sentence(3)} w{n}" for n in range(2 + number * 5 % (most - 1))]
        rows.append(
            {
                "id": [f"00{number}", f'=é,"{number}" <b> ', f"{number}e3"][number % 3],
                "image": str(100 + rng.integers(images)),
                "caption": sentence(6) if number % 4 else "",
                "history": [[sentence(4), sentence(3)] for _ in range(rng.integers(8))],
                "question": sentence(6),
                "options": options,
                "label": int(rng.integers(len(options))),
                "relevance": [*rng.choice([0, 0.4, 1], len(options) - 1).tolist(), 0.2],
            }
        )
    return rows


def write_rows(path, rows, **dialect):
    """A CSV file is as a spreadsheet saves it, with a byte-order mark and CRLF."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({n: [row.get(n) for row in rows] for n in names}), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            (writer := csv.DictWriter(file, names, **dialect)).writeheader()
            for row in rows:
                writer.writerow(
                    {n: json.dumps(v) if type(v) is list else v for n, v in row.items()}
                )
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
