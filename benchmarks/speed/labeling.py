"""How long the labeling page makes its user wait, in a real browser; and whether a kill loses a label.

    python -m benchmarks.speed.labeling PHOTOS [--images=10000] [--keys=60] [--kills=50]

PHOTOS/CLASS/*.jpg are copied until there are so many, each with bytes of its own, so that no feature is cached.
It needs what the tests in a browser do.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from selenium.webdriver import ActionChains

from benchmarks.support.timing import hardware
from tests.browsing import open_browser, texts
from tests.labeling import kill_while_labeling, labeling
from tests.making import write_classes

_SECONDS_BETWEEN_KEYS = 0.7
# From each key to the first frame that has the next image, decoded.
_TIME_THE_KEYS = """
window.waits = [];
addEventListener("keydown", async (event) => {
  await document.getElementById("picture").decode();
  requestAnimationFrame(() => waits.push(performance.now() - event.timeStamp));
});
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--keys", type=int, default=60)
    parser.add_argument("--kills", type=int, default=50)
    arguments = parser.parse_args()
    print(json.dumps(hardware()))
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        if arguments.keys:
            originals = itertools.cycle(sorted(arguments.photos.glob("*/*.jpg")))
            for number, file in zip(range(arguments.images), originals, strict=False):
                copy = root / "photos" / file.parent.name / f"{number}.jpg"
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes() + uuid.uuid4().bytes)
            print(json.dumps(waits(root, arguments.keys)), flush=True)
        if arguments.kills:
            sent = kill_while_labeling(write_classes(root / "few", 10), root / "killed.csv", arguments.kills)
            print(f"Of {sent:,} labels, none that was confirmed was lost in {arguments.kills} kills.")


def waits(root: Path, keys: int) -> dict[str, Any]:
    classes = sorted(folder.name for folder in (root / "photos").iterdir())
    with open_browser() as browser:
        started = time.monotonic()
        with labeling(root / "photos", root / "labels.csv", f"--classes={','.join(classes)}") as server:
            browser.get(server.address)
            while not browser.execute_script("return document.getElementById('picture').naturalWidth"):
                time.sleep(0.02)
            found = {"seconds_to_the_first_image": round(time.monotonic() - started, 2)}
            browser.execute_script(_TIME_THE_KEYS)
            for _ in range(keys):
                time.sleep(_SECONDS_BETWEEN_KEYS)
                name, opinion = texts(browser, "#name")[0], texts(browser, "#opinion")[0]
                if "guesses" in opinion:
                    found.setdefault("seconds_to_the_first_guess", round(time.monotonic() - started))
                ActionChains(browser).send_keys(str((classes.index(name.split("/")[0]) + 1) % 10)).perform()
            milliseconds = browser.execute_script("return waits")
            state = server.ask("state")["state"]
    found |= {name: state[name] for name in ("labeled", "learned_from", "encoded")}
    return found | {"median_milliseconds": round(statistics.median(milliseconds)), "most": round(max(milliseconds))}


if __name__ == "__main__":
    main()
