"""`coaching suggest`, and `coaching label`'s command and server."""

import concurrent.futures
import dataclasses
import itertools
import random
import shlex
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coaching_jax
from coaching_jax.apps import suggest
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.apps.fit.recipe import fit_settings, head_settings
from coaching_jax.apps.label.active_learning import train_and_predict
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.apps.label.worker import Worker
from coaching_jax.apps.label.worker_process import Snapshot
from coaching_jax.cli.arguments import parse
from coaching_jax.support.paths import cache_directory
from tests.apps.fit_files import cached_images, predictions, read_csv, stored, write_csv
from tests.labeling import LocalServer, Tab, kill_while_labeling, labeling, saved
from tests.making import COLOURS, write_classes
from tests.running import finish, run_here


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("label") / "photos", 10)


def test_suggestions_find_every_class_and_filled_in_are_labels(photos, small, fit, tmp_path, monkeypatch):
    monkeypatch.chdir(photos.parent)
    rows = read_csv(run_here("suggest", "--unlabeled=photos", "--count=3", *small).stdout)
    assert [list(row) for row in rows] == [["path", "label"]] * 3 and {row["label"] for row in rows} == {""}
    assert {row["path"].removeprefix(f"{photos}/").split("/")[0] for row in rows} == set(COLOURS)

    file = tmp_path / "labels.csv"
    for filled in range(4):  # no label, one class, and on to all
        write_csv(
            file, [row | {"label": row["path"].split("/")[-2] * (index < filled)} for index, row in enumerate(rows)]
        )
        more = run_here("suggest", "--unlabeled=photos", f"--labeled={file}", "--count=99", *small)
        paths = [row["path"] for row in read_csv(more.stdout)]
        assert len(set(paths)) == 30 - filled and not {row["path"] for row in rows[:filled]} & set(paths)
    assert "only 27 different images are left" in more.stderr
    assert "features of 30 of 30 images are cached" in fit(file, tmp_path / "fit", "--unlabeled=photos").stderr


def test_a_large_pool_is_sampled_the_same_in_every_round(photos, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(suggest, "MAX_POOL", 12)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = {"student.init": f"hf:{backbone}", "data.image_size": 28}
    first = coaching_jax.suggest(photos, 6, config=config)
    (cache,) = cache_directory("features").iterdir()
    assert len(first) == 6 and cached_images(cache) == 12
    second = coaching_jax.suggest(photos, 6, labeled=(first[:1], ["a"]), config=config)
    assert len(second) == 6 and first[0] not in second
    assert cached_images(cache) == 13  # only the labeled image's place in the sample went to a new one


def test_a_fit_honours_the_marks(photos, fit, small, tmp_path):
    files = sorted(photos.glob("*/*.jpg"), key=lambda file: file.name)
    marks = [("random", "")] * 6 + [("suggested", "")] * 6 + [("", "none_of_these")] * 2 + [("", "skipped")]
    rows = [
        {"path": file, "label": file.parent.name * (not status), "chosen": chosen, "status": status}
        for file, (chosen, status) in zip(files, marks, strict=False)
    ]
    write_csv(tmp_path / "labels.csv", rows)
    result = fit(tmp_path / "labels.csv", tmp_path / "fit", f"--unlabeled={photos}")
    assert "Accuracy on 6 labeled images" in result.stdout and "drawn at random" in result.stdout
    assert stored(tmp_path / "fit", "config.json")["split"]["unlabeled"] == 30 - 12 - 2
    assert [row["chosen"] for row in predictions(tmp_path / "fit")].count("random") == 6
    assert "Accuracy on 6 labeled images" in fit(tmp_path / "fit/predictions.csv", tmp_path / "again").stdout
    more = run_here("suggest", f"--unlabeled={photos}", f"--labeled={tmp_path / 'labels.csv'}", "--count=99", *small)
    assert {row["path"] for row in read_csv(more.stdout)} == set(map(str, files[15:]))


@given(st.integers(1, 60), st.integers(0, 99))
def test_every_image_is_queried_once_and_every_third_is_a_random_draw(count, seed):
    strategy = QueryStrategy([f"{number}.jpg" for number in range(count)])
    suggestions = random.Random(seed).sample(strategy.others, len(strategy.others))
    queries = list(strategy.queries(suggestions, (), 0))
    assert sorted(queries) == list(range(count))
    assert queries[2::3] == strategy.draws
    assert [image for image in queries if image not in strategy.reserved] == suggestions
    assert sorted(strategy.queries([], {0}, 5)) == list(range(1, count))


@pytest.mark.slow
def test_a_random_label_can_be_suspect():
    features = to_unit_length(np.tile(np.eye(2, 8), (20, 1)) + np.random.default_rng(0).normal(0, 0.05, (40, 8)))
    labels = {image: "ab"[image % 2] for image in range(20)} | {0: "b"}
    snapshot = Snapshot(labels, frozenset(labels), frozenset(), frozenset())
    settings = head_settings(fit_settings({}))
    assert train_and_predict(features.astype(np.float32), np.arange(40), snapshot, settings, {}).suspects == {0: "a"}


@pytest.fixture(scope="module")
def server(photos, small):
    with labeling(photos, photos.parent / "labels.csv", "--classes=red,blue", *small) as running:
        yield running


@pytest.mark.parametrize("path", ["/", "/page/main.js", "/images/0/small", "/nothing"])
def test_every_request_needs_the_token_and_our_own_host(path, server):
    assert server.request(path)[0] == (404 if path == "/nothing" else 200)
    wrong = [{"Cookie": ""}, {"Cookie": f"coaching_{server.port}=é"}, {"Host": f"example.org:{server.port}"}]
    for headers in (*wrong, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        status, _, answered = server.request(path, **headers)
        assert status == 403 and "Set-Cookie" not in answered
    assert server.request(f"{path}?token=wrong", Cookie="")[0] == 403


def test_the_address_sets_the_cookie_and_images_are_served_by_number_alone(server):
    status, _, headers = server.request(f"/?token={server.token}", Cookie="")
    assert status == 200 and "HttpOnly" in headers["Set-Cookie"] and "SameSite=Strict" in headers["Set-Cookie"]
    assert server.request("/images/29/large")[1].startswith(b"\xff\xd8")
    for path in ("/images/30/large", "/images/-1/large", "/images/red/000.jpg", "/page/../routes.py"):
        assert server.request(path)[0] == 404
    tab = Tab(server)
    assert "no image 30" in tab.label(30, "red") and "no class" in tab.label(0, "a\nb") and tab.label(0, "")
    assert "no status" in tab.change("mark", images=[0], status="x") and "control" in tab.change("add", name="a\nb")
    for body in ("a", {"id": "1", "tab": "1"}, {"id": "2", "tab": "1", "kind": "add", "name": "a", "saw": "0"}):
        assert server.request("/api/change", body)[0] == 400
    assert server.request("/api/change", {}, **{"Content-Type": "text/plain"})[0] == 415
    assert server.request("/api/state", {"tab": "1"}, Cookie="")[0] == 403
    assert server.request("/api/state?session=earlier", {"tab": "1"})[0] == 403


def test_tabs_at_once_lose_no_label_and_a_second_server_is_refused(server, photos):
    with concurrent.futures.ThreadPoolExecutor(4) as tabs:
        list(tabs.map(lambda image, name: Tab(server).label(image, name), range(20), itertools.cycle(["red", "blue"])))
    file = photos.parent / "labels.csv"
    assert sorted(row["label"] for row in saved(file)) == ["blue"] * 10 + ["red"] * 10
    run_here("label", photos, f"--labels={file}", "--no-browser").assert_refused("Another `coaching label`")


def test_a_mistake_is_refused_before_any_page(photos, tmp_path):
    def label(*words):
        return run_here("label", photos, "--no-browser", *words)

    (tmp_path / "notes.csv").write_text("day,weather\n1,rain\n")
    label(f"--labels={tmp_path / 'notes.csv'}").assert_refused("header row")
    assert (tmp_path / "notes.csv").read_text() == "day,weather\n1,rain\n"
    label(f"--labels={tmp_path / 'labels.xlsx'}").assert_refused("CSV file")
    label(f"--labels={tmp_path / 'no/labels.csv'}").assert_refused("does not exist")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        label(f"--labels={tmp_path / 'a.csv'}", f"--port={taken.getsockname()[1]}").assert_refused("cannot be used")
    assert not (tmp_path / "a.csv").exists()


@pytest.mark.slow
def test_no_saved_label_is_lost_in_a_kill(small, tmp_path):
    assert kill_while_labeling(write_classes(tmp_path / "photos", 10), tmp_path / "labels.csv", 4, *small) > 4


@pytest.mark.slow
def test_stopping_prints_only_how_to_go_on(photos, small, tmp_path):
    with labeling(photos, tmp_path / "labels.csv", "--quality=best", *small) as server:
        tab = Tab(server)
        while tab.ask("state")["state"]["encoded"] < 30:
            assert not tab.state["error"]
            time.sleep(0.2)
        server.process.send_signal(signal.SIGINT)
        stopped = finish(server.process)
    last = stopped.stderr.splitlines()[-1]
    assert stopped.status == 130 and last.startswith("coaching fit ") and "--quality=best" in last
    assert "semaphore" not in stopped.stderr


@pytest.mark.slow
def test_the_advice_runs_as_printed_and_the_quality_reaches_the_fit(photos, backbone, siglip, tmp_path, monkeypatch):
    folder = Path(siglip.removeprefix("--siglip=hf:"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, revision: folder / name)
    file = tmp_path / "my labels.csv"
    write_csv(file, [{"path": image, "label": image.parent.name} for image in photos.glob("*/000.jpg")])
    overrides = {"student.init": f"hf:{backbone}", "data.image_size": "28"}
    local = LocalServer(photos, file, quality="best", overrides=overrides)
    worker = Worker(local.arguments, local.session.table, local.session.folder.strategy, server=None)
    model = worker._fit(local.arguments.new_workdir()).workdir
    assert stored(Path(model), "config.json")["fit"]["quality"] == "best"

    lines = dataclasses.replace(local.arguments, quality=None).next_commands(model)
    commands = [shlex.split(line.partition(" > ")[0])[1:] for line in lines if not line.startswith("#")]
    assert [parse(words).command for words in commands] == ["predict", "distill", "export", "label", "fit"]
    assert run_here(*commands[-1]).status == 0
    assert stored(Path(f"{model}_2"), "config.json")["fit"]["quality"] == "best"
