"""Measures how long the labeling page makes its user wait in a real browser, and whether a kill loses a label.

    python -m benchmarks.speed.labeling PHOTOS [--images=10000] [--keys=60] [--kills=50] [--config.KEY=VALUE ...]

PHOTOS/CLASS/*.jpg are copied until there are --images of them. Each copy gets some bytes of its own, so that no feature
is cached. The script needs the `dev` extra, and `chromium` and `chromedriver` on the PATH.
"""

import itertools
import json
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from selenium.webdriver import ActionChains

from benchmarks.support.arguments import config_flags, make_parser, parse_with_overrides
from benchmarks.support.hardware import hardware
from tests.browsing import open_browser, texts
from tests.labeling import Tab, kill_while_labeling, labeling
from tests.making import write_classes

_SECONDS_BETWEEN_KEYS = 0.7
# Records the time from each key to the first frame that has the next image, decoded.
_TIME_THE_KEYS = """
window.waits = [];
addEventListener("keydown", async (event) => {
  await document.getElementById("picture").decode();
  requestAnimationFrame(() => waits.push(performance.now() - event.timeStamp));
});
"""


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--keys", type=int, default=60)
    parser.add_argument("--kills", type=int, default=50)
    arguments, overrides = parse_with_overrides(parser)
    flags = config_flags(overrides)
    print(json.dumps(hardware()))
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        if arguments.keys:
            copy_photos(arguments.photos, root / "photos", arguments.images)
            print(json.dumps(measure_waits(root, arguments.keys, flags)), flush=True)
        if arguments.kills:
            photos = write_classes(root / "few", 10)
            sent = kill_while_labeling(photos, root / "killed.csv", arguments.kills, *flags)  # raises if one is lost
            print(f"Of {sent:,} labels, none that was confirmed was lost in {arguments.kills} kills.")


def copy_photos(photos: Path, folder: Path, count: int) -> None:
    originals = itertools.cycle(sorted(photos.glob("*/*.jpg")))
    for number, file in enumerate(itertools.islice(originals, count)):
        copy = folder / file.parent.name / f"{number}.jpg"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes() + uuid.uuid4().bytes)


def measure_waits(root: Path, keys: int, flags: list[str]) -> dict[str, Any]:
    classes = sorted(folder.name for folder in (root / "photos").iterdir())
    with open_browser() as browser:
        started = time.monotonic()
        with labeling(root / "photos", root / "labels.csv", f"--classes={','.join(classes)}", *flags) as server:
            browser.get(server.address)
            while not browser.execute_script("return document.getElementById('picture').naturalWidth"):
                time.sleep(0.02)
            found = {"seconds_to_the_first_image": round(time.monotonic() - started, 2)}
            browser.execute_script(_TIME_THE_KEYS)
            for _ in range(keys):
                time.sleep(_SECONDS_BETWEEN_KEYS)
                (name,) = texts(browser, "#name")
                if "guesses" in texts(browser, "#guess")[0]:
                    found.setdefault("seconds_to_the_first_guess", round(time.monotonic() - started))
                ActionChains(browser).send_keys(str((classes.index(name.split("/")[0]) + 1) % 10)).perform()
            milliseconds = browser.execute_script("return waits")
            state = Tab(server).state
    found |= {name: state[name] for name in ("labeled", "learned_from", "encoded")}
    return found | {"median_milliseconds": round(statistics.median(milliseconds)), "most": round(max(milliseconds))}


if __name__ == "__main__":
    main()
