"""A whole session in a real browser, by keyboard."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.apps.fit_files import read_csv
from tests.browsing import serious_findings, texts
from tests.labeling import labeling, saved
from tests.making import tinted, write_classes
from tests.running import finish, run_here

AWKWARD = "<img src=x onerror=alert(1)>"
KEYS = {"blue": "1", "green": "2", "red": "3"}


class Page:
    def __init__(self, browser, address):
        self.browser = browser
        browser.get(address)
        self.wait(lambda: self.text("#name"))

    def text(self, selector):
        return "".join(texts(self.browser, selector)[:1])

    def wait(self, condition):
        WebDriverWait(self.browser, 200, 0.1).until(lambda _: condition())

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def press_on(self, selector, *keys):
        self.browser.execute_script("document.querySelector(arguments[0]).focus()", selector)
        self.press(*keys)

    def has_saved(self, count):
        self.wait(lambda: self.text("#saved").startswith(f"{count} label"))

    def classes(self):
        return texts(self.browser, ".class span")

    def check_access(self):
        for scheme, width in (("dark", 768), ("light", 1280)):
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            self.browser.set_window_size(width, 1000)
            assert serious_findings(self.browser) == []
            assert self.browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_from_no_label_to_a_model(browser, small, tmp_path):
    photos, file = write_classes(tmp_path / "my photos", 20), tmp_path / "labels.csv"
    tinted((220, 40, 30), 77).save(photos / "red" / f"{AWKWARD}.jpg")
    with labeling(photos, file, "--classes=blue,green", *small) as server:
        page = Page(browser, server.address)
        assert browser.current_url == f"http://127.0.0.1:{server.port}/"
        page.press("n", AWKWARD, Keys.ENTER)
        page.wait(lambda: page.classes() == ["blue", "green", AWKWARD])

        # Skip, none of these, and undo.
        first = page.text("#name")
        page.press("sx")
        page.wait(lambda: [row["status"] for row in saved(file)] == ["skipped", "none_of_these"])
        page.press("zz")
        page.wait(lambda: page.text("#name") == first and not any(row["status"] for row in saved(file)))

        # The model learns, and only the random images give its accuracy.
        drawn = set()
        for count in range(1, 19):
            name = page.text("#name")
            if "at random" in page.text("#guess"):
                drawn.add(f"my photos/{name}")
            page.press(KEYS[name.split("/")[0]])
            page.has_saved(count)
        assert drawn == {row["path"] for row in saved(file) if row["chosen"] == "random"} and len(drawn) >= 5
        page.wait(lambda: f"on the {len(drawn)} images drawn at random" in page.text("#accuracy-note"))
        assert page.text("#accuracy").startswith("100%")
        page.check_access()

        page.press_on("li:nth-child(3) .rename", Keys.ENTER, "red", Keys.ENTER)
        page.wait(lambda: page.classes() == list(KEYS))
        page.press_on("li:nth-child(3) .rename", Keys.ENTER, "Green", Keys.ENTER)
        page.wait(lambda: page.classes() == ["blue", "green"])
        page.press("z")
        page.wait(lambda: page.classes() == list(KEYS))

        # A grid: one guess is corrected, wrongly, and the rest are confirmed.
        page.press("]")
        page.wait(lambda: page.text(".tile p").startswith("blue?"))
        tiles = len(texts(browser, ".tile"))
        page.check_access()
        page.press_on(".tile", Keys.ARROW_RIGHT, " ", KEYS["red"], Keys.ENTER)
        page.has_saved(18 + tiles)
        assert [row["label"] for row in saved(file) if row["label"] != row["path"].split("/")[1]] == ["red"]
        page.wait(lambda: page.text("#suspect-count") == "1")
        page.press("]]")
        page.wait(lambda: page.text(".tile p") == "red, or blue?")
        page.press(KEYS["blue"], "]")
        page.wait(lambda: page.text("#grid-title").startswith("Unlike any class: 1 to"))

        # A spreadsheet saves an older copy.
        lines = file.read_bytes().splitlines(keepends=True)
        file.write_bytes(b"".join(lines[:-3]))
        page.wait(lambda: "without 3 of these labels" in page.text("#notice"))
        assert sorted(file.read_bytes().splitlines(keepends=True)) == sorted(lines)

        page.press_on("#finish", Keys.ENTER)
        page.press_on("#fit", Keys.ENTER)
        page.wait(lambda: page.text("#ending-title") == "The model is ready")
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
        page.press("1")
        page.wait(lambda: "The server is gone" in page.text("#error") and page.text("#name") == name)
    assert file.read_bytes() == before and page.text("#saved") == f"{18 + tiles} labels saved"
