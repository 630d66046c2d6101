"""A real browser that reaches this machine alone."""

import os
import shutil
from pathlib import Path

import pytest

NODE_MODULES = Path(__file__).with_name("node_modules")


def open_browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    for flag in [
        "--headless",
        "--disable-gpu",
        "--window-size=1280,900",
        *quiet,
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def from_npm(path):
    if not (NODE_MODULES / path).exists():
        pytest.skip("needs `make tests/node_modules`")
    return NODE_MODULES / path


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(element => element.innerText.trim())"
    return browser.execute_script(script, selector)


def serious_findings(browser):
    """Of axe-core, on the page as it stands."""
    browser.execute_script(f"if (!window.axe) {{ {from_npm('axe-core/axe.min.js').read_text()}\n }}")
    violations = browser.execute_async_script("axe.run().then(results => arguments[0](results.violations))")
    serious = [each for each in violations if each["impact"] in ("serious", "critical")]
    return [(each["id"], [node["html"] for node in each["nodes"][:2]]) for each in serious]


def set_screen(browser, width, height, scheme="light"):
    """A window cannot be as narrow as a phone, so the screen is emulated."""
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
