"""The labeling page's file: what it keeps, and what other programs may do to it."""

import shutil
import stat
from pathlib import Path

import pytest

from coaching_jax.apps.label.label_sheet import BLANK, Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.data.settings import Columns
from coaching_jax.support.errors import UserError
from tests.apps.fit_files import write_csv
from tests.data.reading import read_part
from tests.labeling import LocalServer, Tab, full_disk, labels_in, saved
from tests.making import photo

pytestmark = pytest.mark.usefixtures("saves_settle_at_once")

# Commit bc9cc46 wrote bc9cc46.csv. LibreOffice 7.4 made the others from it, with `soffice --headless` and
#   --convert-to csv
#   --infilter=CSV:44,34,76 --convert-to 'csv:Text - txt - csv (StarCalc):59,34,76'    (and ',1,,0,true' to quote)
STORED = Path(__file__).parents[1] / "fixtures/label_files"
STORED_LABELS = {
    "001.jpg": "007",
    "a, b.jpg": "cat, big",
    "c;d.jpg": "a;b",
    'e "f".jpg': 'the "sea"',
    "forêt.jpg": "forêt",
    "g.jpg": "=1+1",
    "h.jpg": "1/2",
    "i.jpg": "true",
    "l.jpg": "cat",
    "写真.jpg": "猫",
}


def write_photos(folder, names):
    folder.mkdir()
    for seed, name in enumerate(names):
        photo(seed, (8, 8)).save(folder / name)
    return folder


def as_fit_reads(file):
    table = read_part(file)
    labeled = zip(table.paths, table.labels.tolist(), strict=True)
    return {path.partition("/")[2]: table.classes[label] for path, label in labeled if label >= 0}


@pytest.fixture
def folder(tmp_path):
    return write_photos(tmp_path / "in", ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def images(tmp_path):
    names = ["a.jpg", "b.jpg", "=c.jpg"]
    write_photos(tmp_path / "in", names)
    return [str(tmp_path / "in" / name) for name in names]


@pytest.mark.parametrize(
    "name", ["bc9cc46", "libreoffice_default", "libreoffice_semicolon", "libreoffice_semicolon_quoted"]
)
def test_a_stored_file_opens_as_it_is_and_carries_on(name, file, tmp_path):
    folder = write_photos(tmp_path / "photos", [*STORED_LABELS, "j.jpg", "k.jpg", "m.jpg", "n.jpg"])
    shutil.copy(STORED / f"{name}.csv", file)
    server = LocalServer(folder, file)
    tab = Tab(server)
    assert file.read_bytes() == (STORED / f"{name}.csv").read_bytes() and as_fit_reads(file) == STORED_LABELS
    assert list(tab.keys()) == list(STORED_LABELS.values())
    assert {card["name"] for card in tab.ask("next", held=[], unsaved=[])["cards"]} == {"m.jpg", "n.jpg"}

    assert not tab.label(server.names.index("n.jpg"), "007", view="guesses")
    assert saved(file, ";" if "semicolon" in name else ",")[:-1] == saved(STORED / "bc9cc46.csv")
    assert as_fit_reads(file) == STORED_LABELS | {"n.jpg": "007"}

    shutil.copy(STORED / "libreoffice_semicolon.csv", file)  # LibreOffice still had it open, and saves it again
    assert "They are back" in tab.ask("state")["state"]["notices"][-1]
    assert as_fit_reads(file) == STORED_LABELS | {"n.jpg": "007"}


def test_a_spreadsheets_file_keeps_all_else_that_it_holds(images, file):
    file.write_text('My labels;;\nNote;File Name;Label\n"x;y";a.jpg;cat\nlater;gone.jpg;\n')
    store = LabelStore(file, Columns())
    store.change({images[2]: Entry("=1+1", "random"), images[1]: Entry(status="skipped")})
    assert file.read_text("utf-8-sig").splitlines() == [
        "My labels;;",
        "Note;File Name;Label;chosen;status",
        '"x;y";in/a.jpg;cat;;',
        "later;gone.jpg;;;",
        ";in/=c.jpg;'=1+1;random;",
        ";in/b.jpg;;;skipped",
    ]
    assert LabelStore(file, Columns()).entries == store.entries and read_part(file).classes == ("=1+1", "cat")


def test_what_an_older_copy_drops_is_put_back_and_its_edits_count(images, file, tmp_path):
    file.write_text("path,label\nin/a.jpg,cat\nin/b.jpg,cat\n")
    store = LabelStore(file, Columns())
    store.change({images[1]: Entry("dog"), images[2]: Entry("dog", "random")})
    file.write_text("path,label\nin/a.jpg,bird\nin/b.jpg,cat\n")
    with pytest.raises(UserError, match="has just saved"):
        store.change({images[0]: BLANK})
    store.merge_other_saves()
    assert [(row["label"], row["chosen"]) for row in saved(file)] == [("bird", ""), ("dog", ""), ("dog", "random")]
    assert "without 2 of these labels" in store.notices[0]

    file.write_text(file.read_text().replace("in/b.jpg,dog", "in/b.jpg,fox"))
    store.merge_other_saves()
    assert store.entries[images[1]].label == "fox" and "had saved for in/b.jpg" in store.notices[1]

    whole = file.read_bytes()
    file.write_bytes(whole.decode().encode("utf-16"))
    with pytest.raises(UserError, match="UTF-8"):
        store.merge_other_saves()
    assert file.read_bytes().decode("utf-16") == whole.decode()
    assert next(tmp_path.glob("labels_rescued_*.csv")).read_bytes().splitlines() == whole.splitlines()
    file.unlink()
    store.merge_other_saves()
    assert [row["label"] for row in saved(file)] == ["bird", "fox", "dog"]


def test_labels_are_found_through_a_link_and_the_newest_spelling_holds(images, file, tmp_path):
    (tmp_path / "link").symlink_to("in")
    file.write_text("path,label\nlink/a.jpg,cat\n")
    store = LabelStore(file, Columns())
    store.change({images[0]: Entry("cat"), images[1]: Entry("cat")})
    file.write_text("path,label\nlink/a.jpg,Cat\n")
    store.merge_other_saves()
    assert [(row["path"], row["label"]) for row in saved(file)] == [("link/a.jpg", "Cat"), ("in/b.jpg", "Cat")]

    older = file.read_text()
    store.change({images[0]: Entry("CAT"), images[1]: Entry("CAT")})
    file.write_text(f"{older}in/=c.jpg,Cat\n")
    store.merge_other_saves()
    assert [row["label"] for row in saved(file)] == ["CAT"] * 3


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize(
    "own",
    [
        {"Reviewed": ["yes", ""]},
        {"reviewed": ["no", "by Kim"]},
        {"confidence": ["high", "0.5"]},
        {"suggested": ["dog", ""]},
        {"Status": ["done", ""]},
        {"Confidence": ["1", ""], "Reviewed": ["", "no"], "Suggested": ["dog", "dog"]},
    ],
    ids=lambda own: "+".join(own),
)
def test_the_users_own_columns_change_nothing(own, place, folder, file):
    tab = Tab(LocalServer(folder, file, "cat,dog"))
    tab.label(0, "cat")
    tab.label(1, "dog")
    rows = []
    for number, row in enumerate(saved(file)):
        cells = list(row.items())
        cells[place:place] = [(name, values[number]) for name, values in own.items()]
        rows.append(dict(cells))
    write_csv(file, rows)
    assert not tab.ask("state")["state"]["error"] and tab.state["saved"] == 2

    tab = Tab(LocalServer(folder, file))
    assert not tab.label(2, "cat", view="guesses") and not tab.state["warnings"]
    assert saved(file)[:2] == rows and not any(saved(file)[2][name] for name in own)
    assert as_fit_reads(file) == {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": "cat"}


@pytest.mark.parametrize(
    "rows",
    [
        "path,label,confidence,reviewed,suggested\nin/a.jpg,cat,,yes,cat\nin/b.jpg,dog,0.9,no,dog\nin/c.jpg,dog,0.8,no,dog\n",
        "path,label,confidence,reviewed\nin/a.jpg,cat,0.7,yes\nin/b.jpg,dog,0.9,\nin/c.jpg,dog,0.8,\n",
    ],
    ids=["fit", "predict"],
)
def test_predictions_never_become_labels_and_an_undo_brings_them_back(rows, folder, file):
    file.write_text(rows)
    before = [row | {"chosen": "", "status": ""} for row in saved(file)]
    tab = Tab(LocalServer(folder, file))
    assert "in/b.jpg, in/c.jpg do not count" in tab.state["warnings"][0]
    tab.label(1, "cat")
    assert as_fit_reads(file) == {"a.jpg": "cat", "b.jpg": "cat"}
    tab.undo()
    assert saved(file) == before


def test_an_undo_leaves_no_blank_row_and_takes_no_row_of_the_users(folder, file):
    file.write_text("path,label,chosen,status,note\nin/a.jpg,,,,\n")
    tab = Tab(LocalServer(folder, file, "cat"))
    for image in range(3):
        tab.label(image, "cat", view="guesses")
    write_csv(file, [row | {"note": "mine" * (row["path"] == "in/b.jpg")} for row in saved(file)])
    assert [tab.undo() for _ in range(3)] == [None] * 3
    assert file.read_text("utf-8-sig").splitlines()[1:] == ["in/a.jpg,,,,", "in/b.jpg,,,,mine"]


@pytest.mark.parametrize("deleted", [["b.jpg"], ["a.jpg", "b.jpg"]])
def test_the_row_of_a_deleted_image_is_kept_and_counts_again_when_it_is_back(deleted, folder, file, tmp_path):
    file.write_text("path,label\nin/a.jpg,cat\nin/b.jpg,dog\n")
    (bin_ := tmp_path / ".bin").mkdir()
    for name in deleted:
        (folder / name).rename(bin_ / name)
    server = LocalServer(folder, file)
    tab = Tab(server)
    assert "in/b.jpg" in tab.state["warnings"][0]
    assert not tab.change("rename", name="dog", new="fox") and not tab.label(server.names.index("c.jpg"), "fox")
    everything = {"a.jpg": "cat", "b.jpg": "fox", "c.jpg": "fox"}
    assert labels_in(file) == everything
    assert as_fit_reads(file) == {name: label for name, label in everything.items() if name not in deleted}

    for name in deleted:
        (bin_ / name).rename(folder / name)
    assert not tab.ask("state")["state"]["warnings"] and as_fit_reads(file) == everything
    assert not any(row["status"] for row in saved(file))


def test_an_image_that_is_deleted_during_the_session_does_not_stop_the_fit(folder, file):
    file.write_text("path,label\nin/a.jpg,cat\nin/b.jpg,dog\nin/c.jpg,dog\n")
    tab = Tab(LocalServer(folder, file))
    (folder / "c.jpg").unlink()
    assert not tab.change("finish") and as_fit_reads(file) == {"a.jpg": "cat", "b.jpg": "dog"}


def test_a_label_file_in_the_wrong_folder_is_refused(folder, file):
    file.write_text("path,label\nelsewhere/a.jpg,cat\n")
    with pytest.raises(UserError, match="move the file"):
        LocalServer(folder, file)


@pytest.mark.parametrize("mode", [0o600, 0o660])
def test_the_mode_is_kept_and_given_to_every_copy(mode, folder, file, tmp_path):
    file.write_text("path,label\nin/a.jpg,cat\n")
    file.chmod(mode)
    tab = Tab(LocalServer(folder, file))
    assert not tab.label(1, "cat")
    file.write_bytes(b"\xff")
    assert "rescued" in tab.label(2, "cat")
    assert [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir() if each.is_file()] == [mode] * 3


def test_a_merge_that_cannot_be_written_changes_nothing(folder, file):
    file.write_text("path,label\nin/a.jpg,cat\nin/b.jpg,dog\n")
    tab = Tab(LocalServer(folder, file, "fox"))
    keys = tab.keys()
    with full_disk():
        assert "No space" in tab.change("rename", name="cat", new="dog")
    assert tab.keys() == Tab(LocalServer(folder, file)).keys() == keys == {"fox": 0, "cat": 1, "dog": 2}


def test_the_same_command_keeps_renamed_and_removed_classes_so(folder, file):
    tab = Tab(LocalServer(folder, file, "a,b,c"))
    tab.change("rename", name="b", new="bee")
    tab.change("remove", name="a")
    assert Tab(LocalServer(folder, file, "a,b,c")).keys() == {"bee": 1, "c": 2}
    assert Tab(LocalServer(folder, file, "c,d")).keys() == {"d": 0, "bee": 1, "c": 2}
    file.unlink()
    assert Tab(LocalServer(folder, file, "b")).keys() == {"b": 0}


def test_stored_keys_of_version_1_open(folder, file):
    file.write_text("path,label\nin/a.jpg,cat\n")
    keys = file.with_name(".labels.csv.keys.json")
    keys.write_text('{"format_version": 1, "classes": ["dog", "", "cat"], "given": ["fox"]}')
    assert Tab(LocalServer(folder, file, "fox")).keys() == {"dog": 0, "cat": 2}
    keys.write_text("{")
    with pytest.raises(UserError, match="can be deleted"):
        LocalServer(folder, file)
