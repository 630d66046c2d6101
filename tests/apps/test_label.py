"""`coaching suggest`, and `coaching label`'s file and server."""

import concurrent.futures
import itertools
import random
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

import coaching_jax
from coaching_jax.apps import suggest
from coaching_jax.apps.label import label_store
from coaching_jax.apps.label.label_sheet import BLANK, Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.data.settings import Columns
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import cache_directory
from tests.apps.fit_files import cached_images, predictions, read_csv, stored, write_csv
from tests.data.reading import read_part
from tests.labeling import kill_while_labeling, labeling, saved
from tests.making import COLOURS, write_classes
from tests.running import run_here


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


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setattr(label_store, "_SECONDS_TO_SETTLE", 0)
    (tmp_path / "in").mkdir()
    files = [tmp_path / "in" / name for name in ("a.jpg", "b.jpg", "=c.jpg")]
    for file in files:
        file.touch()
    return list(map(str, files))


def test_a_spreadsheets_file_keeps_all_else_that_it_holds(images, tmp_path):
    file = tmp_path / "labels.csv"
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


def test_what_an_older_copy_drops_is_put_back_and_its_edits_count(images, tmp_path):
    file = tmp_path / "labels.csv"
    file.write_text("path,label\nin/a.jpg,cat\nin/b.jpg,cat\n")
    store = LabelStore(file, Columns())
    assert store.change({images[1]: Entry("dog"), images[2]: Entry("dog", "random")})[images[2]] == BLANK
    file.write_text("path,label\nin/a.jpg,bird\nin/b.jpg,cat\n")
    store.merge_other_saves()
    assert [(row["label"], row["chosen"]) for row in saved(file)] == [("bird", ""), ("dog", ""), ("dog", "random")]
    assert "without 2 of these labels" in store.notices[0]

    file.write_text(file.read_text().replace("in/b.jpg,dog", "in/b.jpg,fox"))
    store.merge_other_saves()
    assert store.entries[images[1]].label == "fox" and len(store.notices) == 1

    whole = file.read_bytes()
    file.write_bytes(whole.decode().encode("utf-16"))
    with pytest.raises(UserError, match="UTF-8"):
        store.change({images[0]: BLANK})
    assert file.read_bytes().decode("utf-16") == whole.decode()
    assert next(tmp_path.glob("labels_rescued_*.csv")).read_bytes().splitlines() == whole.splitlines()
    file.unlink()
    store.merge_other_saves()
    assert [row["label"] for row in saved(file)] == ["bird", "fox", "dog"]


def test_labels_are_found_through_a_link_and_are_put_back_in_the_files_spelling(images, tmp_path):
    (tmp_path / "link").symlink_to("in")
    file = tmp_path / "labels.csv"
    file.write_text("path,label\nlink/a.jpg,cat\n")
    store = LabelStore(file, Columns())
    assert store.change({images[0]: Entry("cat"), images[1]: Entry("cat")})[images[0]] == Entry("cat")
    file.write_text("path,label\nlink/a.jpg,Cat\n")
    store.merge_other_saves()
    assert [(row["path"], row["label"]) for row in saved(file)] == [("link/a.jpg", "Cat"), ("in/b.jpg", "Cat")]


@pytest.fixture(scope="module")
def server(photos, small):
    with labeling(photos, photos.parent / "labels.csv", "--classes=red,blue", *small) as running:
        yield running


@pytest.mark.parametrize("path", ["/", "/page/main.js", "/images/0/small", "/api/state", "/nothing"])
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
    for changes in (
        [{"image": 30, "label": "a"}],
        [{"image": 0, "label": "a\nb"}],
        [{"label": "a"}],
        "a",
        [{"image": 0, "status": "x"}],
    ):
        assert server.request("/api/labels", {"changes": changes})[0] == 400
    assert server.request("/api/labels", {"changes": []}, **{"Content-Type": "text/plain"})[0] == 415


def test_two_tabs_lose_no_label_and_a_second_server_is_refused(server, photos):
    with concurrent.futures.ThreadPoolExecutor(4) as tabs:
        list(tabs.map(server.label, range(20), itertools.cycle(["Red", "blue"])))
    file = photos.parent / "labels.csv"
    assert sorted(row["label"] for row in saved(file)) == ["blue"] * 10 + ["red"] * 10
    before = saved(file)
    stale = server.ask("labels", changes=[{"image": 0, "was": "", "status": "skipped"}])
    assert "stays so" in stale["state"]["notices"][-1] and saved(file) == before
    server.ask("labels", changes=server.ask("labels", changes=[{"image": 0, "status": "skipped"}])["undo"])
    assert saved(file) == before and server.request("/api/state?session=earlier")[0] == 403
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
