"""A whole session in a real browser, by keyboard."""

import pytest
from selenium.webdriver import Keys

from tests.apps.fit_files import read_csv
from tests.apps.label_page import Page
from tests.labeling import labeling, saved
from tests.making import tinted, write_classes
from tests.running import finish, run_here

AWKWARD = "<img src=x onerror=alert(1)>"
KEYS = {"blue": "1", "green": "2", "red": "3"}


@pytest.mark.slow
def test_from_no_label_to_a_model(browser, small, tmp_path):
    photos, file = write_classes(tmp_path / "my photos", 20), tmp_path / "labels.csv"
    tinted((220, 40, 30), 77).save(photos / "red" / f"{AWKWARD}.jpg")
    with labeling(photos, file, "--classes=blue,green", *small) as server:
        page = Page(browser, server.address)
        assert browser.current_url == f"http://127.0.0.1:{server.port}/"
        page.press("n", AWKWARD, Keys.ENTER, Keys.ENTER)
        page.wait(lambda: list(page.keys()) == ["blue", "green", AWKWARD])

        # Skip, none of these, and undo.
        first = page.answer("s")
        page.answer("x")
        page.wait(lambda: [row["status"] for row in saved(file)] == ["skipped", "none_of_these"])
        page.press("zz")
        page.wait(lambda: page.text("#name") == first and not saved(file))

        # The model learns, and only the random images give its accuracy.
        drawn = set()
        for count in range(1, 19):
            name = page.text("#name")
            if "at random" in page.text("#guess"):
                drawn.add(f"my photos/{name}")
            page.answer(KEYS[name.split("/")[0]])
            page.has_saved(count)
        assert drawn == {row["path"] for row in saved(file) if row["chosen"] == "random"} and len(drawn) >= 5
        page.shows("#accuracy-note", f"on the {len(drawn)} images drawn at random", seconds=200)
        assert page.text("#accuracy").startswith("100%")
        page.check_access()

        page.press_on("li:nth-child(3) .rename", Keys.ENTER, "red", Keys.ENTER)
        page.wait(lambda: list(page.keys()) == list(KEYS))
        page.press_on("li:nth-child(3) .rename", Keys.ENTER, "Green", Keys.ENTER)
        page.wait(lambda: list(page.keys()) == ["blue", "green"])
        page.press("z")
        page.wait(lambda: list(page.keys()) == list(KEYS))

        # A grid: one guess is corrected, wrongly, and the rest are confirmed.
        page.press("]")
        page.wait(lambda: page.text(".tile p").startswith("blue?"))
        tiles = len(page.tiles())
        page.check_access()
        page.wait(lambda: page.text("#confirm") == f"Confirm {tiles}")
        page.press(Keys.ARROW_RIGHT, Keys.ARROW_RIGHT, " ")
        page.answer(KEYS["red"])
        page.answer(Keys.ENTER)
        page.has_saved(18 + tiles)
        assert [row["label"] for row in saved(file) if row["label"] != row["path"].split("/")[1]] == ["red"]
        page.wait(lambda: page.text("#suspect-count") == "1")
        page.press("]]")
        page.wait(lambda: page.text(".tile p") == "red, or blue?")
        page.press(Keys.ARROW_RIGHT, KEYS["blue"], "]")
        page.wait(lambda: page.text("#grid-title").startswith("Unlike any class: 1 to"))

        # A spreadsheet saves an older copy.
        lines = file.read_bytes().splitlines(keepends=True)
        file.write_bytes(b"".join(lines[:-3]))
        page.wait(lambda: "without 3 of these labels" in page.text("#notices"))
        assert sorted(file.read_bytes().splitlines(keepends=True)) == sorted(lines)

        page.press_on("#finish", Keys.ENTER)
        page.press_on("#fit", Keys.ENTER)
        page.shows("#ending-title", "The model is ready", seconds=200)
        page.check_access()
        ended = finish(server.process)
    assert ended.status == 0 and page.text("#commands") in ended.stdout and "coaching distill" in ended.stdout
    assert f"Accuracy on {len(drawn)} labeled images" in page.text("#verdict")
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    predicted = read_csv(run_here("predict", tmp_path / "labels_fit", photos).stdout)
    assert len(predicted) == 61 and all(row["label"] == row["path"].split("/")[-2] for row in predicted)

    # The same command carries on, and the page says when the server has gone.
    with labeling(photos, file, *small) as server:
        page = Page(browser, server.address)
        page.has_saved(18 + tiles)
        name, before = page.text("#name"), file.read_bytes()
        server.process.kill()
        server.process.wait()
        page.shows("#error", "The server cannot be reached")
        assert page.answer("1") == page.text("#name") == name
    assert file.read_bytes() == before and page.text("#saved") == f"{18 + tiles} labels saved"
