"""What went wrong on the labeling page, each in a real browser. The server runs here, with a made-up model."""

import logging
import socket
import threading
import time

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from werkzeug.serving import make_server

from coaching_jax.apps.label.worker_process import FitFailed, ModelState, Stopped
from tests.apps.label_page import Page
from tests.browsing import set_screen
from tests.labeling import LocalServer, Tab, full_disk, labels_in, saved
from tests.making import write_classes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("saves_settle_at_once")]

DESKTOP, TABLET, PHONE = (1280, 800), (768, 1024), (390, 800)


class Site:
    """A port whose session can be replaced, as by a restart."""

    def __init__(self, browser, photos, file, port):
        self.browser, self.photos, self.file, self.port = browser, photos, file, port

    def start(self, classes="blue,green,red", **model):
        self.server = LocalServer(self.photos, self.file, classes, self.port)
        self.session = self.server.session
        if model:
            self.server.predict_by_folder(**model)
        return self.open()

    def open(self):
        return Page(self.browser, f"http://127.0.0.1:{self.port}/?token={self.server.TOKEN}")

    def open_second_tab(self):
        self.browser.switch_to.new_window("tab")
        return self.open()

    def label_elsewhere(self, name, label):
        assert not Tab(self.server).label(self.server.names.index(name), label, view="labels")

    def labels(self):
        return labels_in(self.file)


@pytest.fixture
def site(browser, tmp_path):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    set_screen(browser, *DESKTOP)
    first_tab = browser.current_window_handle
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        site = Site(browser, write_classes(tmp_path / "photos", 24), tmp_path / "labels.csv", port)
        http = make_server("127.0.0.1", port, lambda *request: site.server.app(*request), True, fd=listener.fileno())
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        yield site
        for tab in set(browser.window_handles) - {first_tab}:
            browser.switch_to.window(tab)
            browser.close()
        browser.switch_to.window(first_tab)
        browser.get("about:blank")
        http.shutdown()
    assert [entry for entry in browser.get_log("browser") if entry["source"] == "javascript"] == []


def test_an_undo_erases_nothing_that_another_tab_or_a_spreadsheet_saved(site):
    first = site.start()
    kept, edited, skipped = first.answer("1"), first.answer("1"), first.answer("s")
    second = site.open_second_tab()
    assert second.text("#name") != first.front().text("#name")
    second.front().open("labels")
    second.click(".tile", second.tiles().index(skipped))
    second.answer("2")
    site.file.write_text(site.file.read_text().replace(f"{edited},blue", f"{edited},red"))

    first.front().press("z")
    first.shows("#notices", "Nothing was undone. Another tab")
    first.press("z")
    first.shows("#notices", "Nothing was undone. Another program")
    assert site.labels() == {kept: "blue", edited: "red", skipped: "green"}
    first.browser.refresh()  # the server has kept the history
    first.wait(lambda: first.text("#name"))
    first.press("z")
    first.wait(lambda: first.text("#name") == kept)
    assert site.labels() == {edited: "red", skipped: "green"}


def test_no_change_overwrites_what_it_has_not_seen(site):
    page = site.start(num_labels=2)
    for key in "1sx":
        name = page.text("#name")
        site.label_elsewhere(name, "red")
        page.answer(key)
        page.shows("#notices", f"Another tab has changed {name.split('/')[1]}")
        assert site.labels()[name] == "red" and page.text("#name") != name

    page.open("guesses")
    page.wait(lambda: page.text("#confirm") == f"Confirm {len(page.tiles())}")
    unseen = page.tiles()[0]
    site.label_elsewhere(unseen, "green")
    page.click("#confirm")
    page.wait(lambda: unseen not in page.tiles())

    page.click(".rename", 1)
    site.label_elsewhere(page.tiles()[0], "green")
    before = site.labels()
    page.press("blue")
    assert page.text("#rename") == "Merge"
    page.press(Keys.ENTER)
    page.settle()
    assert site.labels() == before and sorted(before.values()) == ["green"] * 2 + ["red"] * 3


def test_a_class_keeps_its_key_through_a_restart_a_merge_and_its_undo(site):
    page = site.start(classes=None)
    names = ["wood", "glass", "paper", "metal", "soil", "plastic"]
    page.press("n", *(name + Keys.ENTER for name in names), Keys.ESCAPE)
    keys = dict(zip(names, "123456", strict=True))
    page.wait(lambda: page.keys() == keys)
    assert saved(site.file) == []  # no `s` has skipped an image
    page.answer("6")
    page.answer("2")

    page = site.start(classes=None)
    assert page.keys() == keys
    page.click(".rename", 1)
    page.press("soil", Keys.ENTER)
    page.wait(lambda: page.keys() == {name: key for name, key in keys.items() if name != "glass"})
    page.press("z")
    page.shows("#remark", "Took back the merge of 'glass' into 'soil'")
    assert page.keys() == keys and list(site.labels().values()) == ["plastic", "glass"]


def test_undo_takes_back_a_new_class_and_an_empty_one_can_be_removed(site):
    page = site.start()
    name = page.answer("1")
    page.press("n", "oops", Keys.ENTER, Keys.ESCAPE, "z")
    page.shows("#remark", "Took back the new class 'oops'")
    assert list(page.keys()) == ["blue", "green", "red"] and site.labels() == {name: "blue"}
    page.click(".rename", 1)
    page.click("#remove")
    page.wait(lambda: page.keys() == {"blue": "1", "red": "3"})
    page.press("zz")
    page.shows("#remark", f"Took back the label 'blue' for {name}")
    assert len(page.keys()) == 3 and saved(site.file) == []


def test_a_double_tap_labels_one_image(site):
    page = site.start()
    clicked = page.text("#name")
    page.look()
    page.double_click(".class")
    typed = page.text("#name")
    page.look()
    now = time.time()
    for key, delay in (("2", 0), ("2", 0.15), ("s", 0.25)):
        page.send_key(key, timestamp=now + delay)
    page.settle()
    assert site.labels() == {clicked: "blue", typed: "green"}


def test_confirm_saves_only_what_was_seen_and_not_ticked(site):
    set_screen(site.browser, *PHONE)
    page = site.start(num_labels=2)
    page.open("guesses")
    tiles = page.tiles()
    page.click(".tile", 1)
    page.wait(lambda: page.text("#confirm") == "Confirm 5")
    page.double_click("#confirm")
    page.settle()
    assert list(site.labels()) == [tiles[0], *tiles[2:6]] and len(tiles) > 11

    page.wait(lambda: page.text("#confirm") == "Confirm 5")
    now = time.time()
    page.send_key("Enter", timestamp=now)
    page.send_key("Enter", timestamp=now + 0.2)
    page.settle()
    assert list(site.labels()) == [tiles[0], *tiles[2:11]]


def test_nothing_applies_to_a_tile_that_nobody_chose(site):
    site.file.write_text("path,label\nphotos/blue/000.jpg,blue\nphotos/red/000.jpg,red\nphotos/red/001.jpg,red\n")
    before = site.labels()
    page = site.start(num_labels=3, outliers=(30,))
    for view in ("guesses", "outliers", "labels"):
        page.open(view)
        page.click(".tile")
        page.look()
        page.click(".tile")
        page.press("2sx")
        page.click("#none")
        page.shows("#remark", "Tick an image first")
    page.click(".class", 0)
    page.wait(lambda: page.tiles() == ["blue/000.jpg"])
    assert site.labels() == before


def test_reserved_and_skipped_images_are_listed_and_a_confirmed_suspect_is_not(site):
    page = site.start()
    draws = site.session.folder.strategy.draws
    suspect, skipped = page.answer("1"), page.answer("s")
    assert saved(site.file)[0]["chosen"] == "random"
    model = {"suspects": {draws[0]: "green"}, "outliers": tuple(draws[1:7])}
    site.server.predict_by_folder(**model)
    page.open("outliers")
    assert len(page.tiles()) == 6 and page.tiles()[0] == skipped
    assert page.texts(".tile p") == ["Skipped"] + ["Guess hidden"] * 5

    page.open("suspects")
    assert page.tiles() == [suspect]
    page.press(Keys.ARROW_RIGHT)
    page.answer("1")
    page = site.start(**model)
    page.open("suspects")
    assert page.text("#no-tiles") == "No label is suspect." and site.labels()[suspect] == "blue"


def test_the_page_opens_with_a_deleted_image_and_the_users_own_columns(site):
    rows = "photos/red/000.jpg,red,random,,,0.5\nphotos/red/gone.jpg,red,random,,yes,\n"
    site.file.write_text(f"path,label,chosen,status,Reviewed,confidence\n{rows}")
    page = site.start()
    page.shows("#notices", "missing: photos/red/gone.jpg")
    page.answer("1")
    page.has_saved(3)


def test_changes_wait_for_a_suspended_server_and_count_once(site):
    page = site.start()
    first = page.answer("3")
    page.run("const timeout = AbortSignal.timeout; AbortSignal.timeout = () => timeout.call(AbortSignal, 1000)")
    page.look()
    with site.session.lock:
        second = page.text("#name")
        page.press("1")
        page.look()
        page.press("2z")
        page.shows("#error", "will save your last 3 changes")
        assert page.text("#saved") == "3 changes waiting" and not page.text("#notices")
    page.has_saved(2)
    assert site.labels() == {first: "red", second: "blue"} and not page.text("#error") + page.text("#notices")


def test_an_answer_that_gets_lost_does_not_repeat_its_change(site):
    page = site.start()
    first, _ = page.answer("1"), page.answer("2")
    page.run("""
        const send = fetch;
        window.fetch = async (address, options) => {
          const response = await send(address, options);
          if (!address.includes("change")) return response;
          window.fetch = send;
          throw new TypeError("Failed to fetch");
        };
    """)
    page.press("z")
    page.shows("#error", "has not confirmed your last change")
    page.shows("#remark", "Took back the label 'green'")
    assert site.labels() == {first: "blue"} and not page.text("#notices")


def test_a_change_that_failed_can_be_tried_again(site):
    page = site.start()
    first = page.answer("1")
    with full_disk():
        second = page.text("#name")
        page.look()
        with site.session.lock:
            page.press("2z")  # this undo is meant for the label that fails
        page.shows("#notices", "A change was not saved")
        page.wait(lambda: page.text("#name") == second)
        page.settle()
        assert "Nothing was undone" not in page.text("#notices")
        page.press("z")
        page.shows("#notices", "Nothing was undone")
    assert site.labels() == {first: "blue"}
    page.press("z")
    page.has_saved(0)


def test_each_message_is_true_now(site):
    page = site.start()
    page.open("guesses")
    page.shows("#no-tiles", "starts once two classes have a label")
    site.label_elsewhere("blue/000.jpg", "blue")
    site.label_elsewhere("red/000.jpg", "red")
    page.shows("#no-tiles", "is learning from your first labels")
    site.server.predict_by_folder()
    page.wait(page.tiles)
    page.open("labels")
    page.click(".class", 1)
    page.shows("#no-tiles", "has the label 'green'")

    page.click("#finish")
    page.click("#fit")
    page.shows("#ending-title", "Fitting")
    site.session.receive(FitFailed("The disk is full."))
    page.shows("#ending-note", "The disk is full.")
    page.click("#ending .cancel")
    page.click("#finish")
    assert "disk" not in page.text("body")
    page.press(Keys.ESCAPE)

    whole = site.file.read_bytes()
    site.file.write_bytes(b"\xff")
    page.shows("#error", "No label can be saved")
    site.file.write_bytes(whole)
    page.wait(lambda: not page.run("return error.checkVisibility()"))
    site.session.receive(ModelState())
    site.session.receive(Stopped("No encoder."))
    page.open("suspects")
    assert page.text("#no-tiles") == "The model has stopped learning." and "coaching fit" in page.text("#error")


def test_an_old_tab_says_that_its_session_has_ended(site, monkeypatch):
    page = site.start()
    monkeypatch.setattr(LocalServer, "TOKEN", "another")
    site.server = LocalServer(site.photos, site.file, port=site.port)
    page.shows("#error", "session has ended. Open the address")
    page.look()
    page.press("1")
    page.browser.refresh()
    assert page.text("main p").startswith("Open the address") and saved(site.file) == []


def test_keys_work_after_the_class_menu_under_caps_lock_and_in_another_script(site):
    page = site.start(num_labels=2)
    name = page.answer("S")
    assert site.labels() == {name: "skipped"}
    page.send_key("я", code="KeyZ")
    page.shows("#remark", "Took back the skip")
    page.open("guesses")
    Select(page.browser.find_element("id", "grid-class")).select_by_value("red")
    page.wait(lambda: page.text(".tile p").startswith("red?"))
    page.press(Keys.ARROW_DOWN, Keys.ARROW_RIGHT)
    page.answer("2")
    assert site.labels() == {page.tiles()[1]: "green"}
    page.press_on("#grid-class", "[")
    page.wait(lambda: page.run("return queue.checkVisibility()"))


@pytest.mark.parametrize("screen", [DESKTOP, TABLET, PHONE], ids=["desktop", "tablet", "phone"])
def test_buttons_stay_put_and_no_name_is_cut(screen, site):
    set_screen(site.browser, *screen)
    long_name = "Northern corn leaf blight"
    (site.photos / "blue").rename(site.photos / long_name)
    page = site.start(f"{long_name},green,red")
    places = [page.box(".class"), page.box("#skip")]
    accuracy = {"top1": 0.8, "interval": [0.5, 0.9], "examples": 10}
    site.server.predict_by_folder(accuracy=accuracy, changed_share=0.2)
    site.file.unlink()  # which brings a notice
    page.shows("#notices", "written again")
    page.shows("#trend", "20%")
    assert [page.box(".class"), page.box("#skip")] == places

    is_cut = """return [...document.querySelectorAll('.tile p, .class span, #name')].some(
        each => each.scrollWidth > each.clientWidth || each.scrollHeight > each.clientHeight + 1)"""
    assert not page.run(is_cut)
    page.open("guesses")
    assert page.text(".tile p") == f"{long_name}? 90%" and not page.run(is_cut)
    confirm = page.box("#confirm")
    page.run("tiles.lastChild.scrollIntoView()")
    assert page.box("#confirm") == confirm and 0 < confirm["top"] < screen[1] / 2
