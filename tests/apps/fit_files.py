"""Reads and writes the files of a fit."""

import contextlib
import csv
import io
import json
import sqlite3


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


def cached_images(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        return database.execute("SELECT count(*) FROM features").fetchone()[0]
