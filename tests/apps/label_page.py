"""Drives the labeling page in a real browser, as a user does."""

import time

from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from tests.browsing import serious_findings, set_screen, texts

_LOOK_SECONDS = 0.32  # the page ignores an answer that comes sooner


class Page:
    def __init__(self, browser, address):
        self.browser = browser
        self.window = browser.current_window_handle
        browser.get(address)
        self.wait(lambda: self.text("#saved") and "Waiting" not in self.text("#nothing:not([hidden])"))

    def front(self):
        self.browser.switch_to.window(self.window)
        return self

    def run(self, script, *values):
        return self.browser.execute_script(script, *values)

    def texts(self, selector):
        return texts(self.browser, selector)

    def text(self, selector):
        return "".join(self.texts(selector)[:1])

    def wait(self, condition, seconds=60):
        WebDriverWait(self.browser, seconds, 0.05).until(lambda _: condition())

    def shows(self, selector, words, seconds=60):
        self.wait(lambda: words in " ".join(self.texts(selector)), seconds)

    def look(self):
        """Waits until the image, if there is one, has been on the screen for long enough."""
        self.wait(lambda: self.run("return !picture.checkVisibility() || picture.dataset.hasAppeared"))
        time.sleep(_LOOK_SECONDS)

    def settle(self):
        self.shows("#saved", " saved")

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def press_on(self, selector, *keys):
        self.run("document.querySelector(arguments[0]).focus()", selector)
        self.press(*keys)

    def answer(self, key):
        """Looks, presses the key, and returns the name of the image that was shown."""
        self.wait(lambda: self.text("#name") or self.run("return queue.hidden"))
        self.look()
        name = self.text("#name")
        self.press(key)
        self.settle()
        return name

    def click(self, selector, index=0):
        self.browser.find_elements("css selector", selector)[index].click()

    def double_click(self, selector):
        """The second click comes late, when the page has moved on."""
        box = self.box(selector)
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left"}
        for count in (1, 2):
            for kind in ("mousePressed", "mouseReleased"):
                self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", place | {"type": kind, "clickCount": count})
            time.sleep(0.45)

    def send_key(self, key, **details):
        for kind in ("keyDown", "keyUp"):
            self.browser.execute_cdp_cmd("Input.dispatchKeyEvent", {"type": kind, "key": key} | details)

    def open(self, view):
        self.click(f"[data-view={view}]")
        self.wait(lambda: self.tiles() or self.text("#no-tiles") != "Loading…")

    def tiles(self):
        return self.run("return [...document.querySelectorAll('.tile')].map(tile => tile.title)")

    def box(self, selector):
        return self.run("return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()", selector)

    def has_saved(self, count):
        self.wait(lambda: self.text("#saved").startswith(f"{count} label"))

    def keys(self):
        cells = self.texts(".class kbd, .class span")
        return dict(zip(cells[1::2], cells[::2], strict=True))

    def check_access(self):
        for screen in ((390, 800, "light"), (768, 1000, "dark"), (1280, 900, "light")):
            set_screen(self.browser, *screen)
            assert serious_findings(self.browser) == []
            assert self.run("return document.documentElement.scrollWidth <= innerWidth")
