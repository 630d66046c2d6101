"""Reads and writes the files of a fit."""

import csv
import io
import json


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def predictions(workdir):
    return read_csv((workdir / "predictions.csv").read_text(encoding="utf-8-sig"))


def write_csv(file, rows):
    with file.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.DictWriter(opened, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def stored(workdir, name):
    return json.loads((workdir / name).read_text())
