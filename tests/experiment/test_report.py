"""`coaching report` in a real browser, and users' text in the page and in spreadsheets."""

import csv
import io
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coaching_jax.data import spreadsheet
from tests.browsing import set_screen
from tests.making import COLOURS, photo, write_classes
from tests.running import overrides, run_here

NAMES = {"blue": "<img src=x onerror=alert(1)>", "green": "=1+1", "red": "$a$ & {{ 7 }} 写真"}
FILE_NAME = '@"><script>alert(1)<script>.jpg'


@pytest.fixture(scope="module")
def awkward(fit, tmp_path_factory):
    """A fit with awkward names, one wrong label, one wrong test label, and one outlier in its pool."""
    root = tmp_path_factory.mktemp("awkward")
    for name, count, seed in (("labeled", 4, 0), ("pool", 8, 100), ("test", 4, 200)):
        write_classes(root / name, count, seed)
    (root / "labeled/red/000.jpg").rename(root / "labeled/blue/wrong.jpg")
    (root / "test/red/000.jpg").rename(root / "test/green/mistake.jpg")
    photo().save(root / "pool" / FILE_NAME)
    for part in ("labeled", "test"):
        for colour in COLOURS:
            (root / part / colour).rename(root / part / NAMES[colour])
    assert fit(root / "labeled", root / "pool", f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}").status == 0
    return root / "pool"


@pytest.mark.slow
def test_the_page_in_a_browser(awkward, trained, browser, tmp_path):
    page = tmp_path / "report.html"
    assert run_here("report", awkward, trained, f"--output={page}").stdout == f"{page}\n"
    browser.get(page.as_uri())

    def texts(selector):
        return browser.execute_script(
            f"return [...document.querySelectorAll('{selector}')].map(e => e.innerText.trim())"
        )

    assert browser.get_log("browser") == [] and texts("script") == []
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth && /^data:/.test(i.src))")
    assert "Validation accuracy" in texts(".charts figcaption") and "91.7% (64.6% to 98.5%)" in texts("#runs td")
    assert texts("h2")[-1] == "Training" and texts("#run1 .recall")[0].startswith("100% (44% to 100%)")
    assert texts("#run1 .classes tbody th") == sorted(NAMES.values())
    assert texts("#run1 .count") == ["3", "", "", "", "4", "", "1", "", "4"]
    assert texts("#run1 .mistakes small") == ["mistake.jpg"]
    assert texts("#run1 .suspects small")[0] == "wrong.jpg" and texts("#run1 .suspects b")[0] == NAMES["blue"]
    assert texts("#run1 .unfamiliar small")[0] == FILE_NAME
    counts = [int(count or 0) for count in texts("#run2 .count")]
    assert sum(counts) == 500 and sum(counts[::11]) / 500 == run_here("evaluate", trained).json()["top1"]
    assert len(texts("#run2 .unfamiliar img")) == 24
    entropies = [float(text.split()[1]) for text in texts("#run2 .guesses b")]
    assert len(entropies) == 6 and entropies == sorted(entropies) and len(texts("#run2 .guesses span")) == 30
    assert texts("#run2 .views th") == ["Image", "Weak", "Strong"] and len(texts("#run2 .views img")) == 30
    drawn = {"Accuracy of the pseudo labels", "Mask rate", "Learning rate", "Gradient norm", "Loss term: consistency"}
    assert drawn < set(texts(".charts figcaption"))
    assert "What the teacher sees" in texts("#run2 h3") and "What the model sees" in texts("#run1 h3")
    assert texts(".gains td")[8] == f"{sum(counts[::11]) / 5 - 1100 / 12:+.2f}"

    # On a phone, a matrix of ten classes fits, and the names stay in sight when it scrolls.
    set_screen(browser, 390, 800)
    names, last_count = ("#run2 .classes tbody th", "#run2 .classes tbody tr .count:nth-of-type(10)")
    box = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
    assert browser.execute_script(box, last_count)["right"] <= 390
    left = browser.execute_script(box, names)["left"]
    browser.execute_script("document.querySelectorAll('.scrolls').forEach(each => each.scrollLeft = 999)")
    assert browser.execute_script(box, names)["left"] == left > 0
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_names_are_no_formulas_and_are_read_back(awkward, fit, tmp_path, monkeypatch):
    monkeypatch.chdir(awkward)
    tables = [(awkward / name).read_text(encoding="utf-8-sig") for name in ("predictions.csv", "suspect_labels.csv")]
    tables.append(run_here("predict", ".", ".", "--top=3").stdout)
    cells = {cell for table in tables for row in csv.reader(io.StringIO(table)) for cell in row}
    assert {"'=1+1", f"./{FILE_NAME}"} <= cells and not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    assert fit(awkward / "predictions.csv", tmp_path, f"--test={awkward.parent / 'test'}").status == 0
    assert "91.7%" in (tmp_path / "results.json").read_text()


@given(st.text("=+-@' \t01a.", max_size=5))
def test_escaping_is_undone_exactly(name):
    for cell in (spreadsheet.as_text(name), spreadsheet.as_kept_text(name)):
        assert not cell.lstrip().startswith(tuple("=+-@")) or float(cell) <= 0
    assert spreadsheet.from_text(spreadsheet.as_kept_text(name)) == name


def test_names_that_a_spreadsheet_would_rewrite_are_kept_as_text():
    names = ["007", "1.10", "1-2", "1e5", "True", "0", "120", "3 cats", "truest"]
    assert [spreadsheet.as_kept_text(name) != name for name in names] == [True] * 5 + [False] * 4


def test_a_directory_of_runs_whose_data_is_gone(tmp_path):
    data = write_classes(tmp_path / "data/train", 4).parent
    changes = overrides(data__path=data, data__num_labeled=6, data__num_validation=3, steps=2, augment__ops="none")
    assert run_here("train", "--config=digits:supervised", *changes, f"--workdir={tmp_path / 'runs/a'}").status == 0
    shutil.rmtree(data)
    page = tmp_path / "page.html"
    page.write_text("mine")
    run_here("report", tmp_path / "runs", f"--output={page}").assert_refused("is no report")
    page.unlink()
    for _ in range(2):  # an earlier report is replaced
        assert "shows no images" in run_here("report", tmp_path / "runs", f"--output={page}").stderr
    assert "runs/a" in page.read_text() and "Recall on validation" in page.read_text()
    run_here("report", tmp_path / "nothing", f"--output={page}").assert_refused("not a run directory")
