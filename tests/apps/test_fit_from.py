"""The second week: `fit --from`, `predict --review`, and `evaluate` on a class that the model lacks."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import coaching_jax
from coaching_jax.apps.features import learning
from coaching_jax.apps.fit import fitting
from coaching_jax.apps.fit.inherited_settings import with_inherited
from coaching_jax.apps.fit.listing import FitArguments, list_inputs
from coaching_jax.apps.fit.parent import Parent
from coaching_jax.data.listing import Images, list_own_images
from coaching_jax.data.table import USED, Mark, Role
from coaching_jax.support.errors import UserError
from tests.apps.fit_files import predictions, read_csv, stored, write_csv
from tests.making import COLOURS, photo, tinted, write_classes
from tests.running import run_here, snapshot


def write_amber(root, count, seed):
    """A class that sorts before all the others."""
    (root / "amber").mkdir(parents=True)
    for index in range(count):
        tinted((240, 200, 20), seed + index).save(root / f"amber/{index:03d}.jpg")
    return root


def write_labels(file, *lines, header="path,label"):
    file.write_text("\n".join([header, *lines]) + "\n")
    return file


def fit_from(parent, workdir, *words):
    return run_here("fit", f"--from={parent}", f"--workdir={workdir}", *words)


def listed(parent, labeled=None, unlabeled=None, test=None):
    """What a fit from `parent` would learn from and score, without the fit."""
    images = Images(labeled, unlabeled, test)
    return list_inputs(FitArguments(images=images, workdir=parent.parent / "next", overrides={}, start_from=parent))


def counts(table):
    return [len(table.rows(role)) for role in USED]


def label_of(table, path):
    (row,) = (row for row, own in enumerate(table.whole_paths()) if own == str(path))
    return table.classes[table.labels[row]]


@pytest.fixture
def root(fitted, tmp_path):
    """A copy of the first week: `fit`, with 9 images in `labeled`, 30 in `pool` and 12 in `test`. They were moved."""
    root = shutil.copytree(fitted.parent, tmp_path / "project [1] é")
    file = root / "fit/images.jsonl"
    file.write_text(file.read_text().replace(str(fitted.parent), "/where/they/were"))
    return root


@pytest.fixture(scope="module")
def weeks(fitted, tmp_path_factory):
    """Three fits in a row, each from the last, with one label file that is written anew each week."""
    root = shutil.copytree(fitted.parent, tmp_path_factory.mktemp("weeks") / "project")
    first = snapshot(root / "fit")
    write_amber(root / "new", 4, 300)
    write_amber(root / "more_test", 2, 400)
    lines = [f"new/amber/00{index}.jpg,amber" for index in range(3)]
    write_labels(root / "labels.csv", *lines, "pool/red/000.jpg,red", "labeled/blue/000.jpg,green")
    words = [f"--labeled={root / 'labels.csv'}", f"--unlabeled={root / 'new'}", f"--test={root / 'more_test'}"]
    second = fit_from(root / "fit", root / "second", *words)
    assert second.status == 0, second.stderr
    write_labels(root / "labels.csv", "pool/green/000.jpg,green", "test/red/000.jpg,blue")
    third = fit_from(root / "second", root / "third", words[0], "--config.seed=1")
    assert third.status == 0, third.stderr
    assert snapshot(root / "fit") == first
    return root, second, third


def test_the_second_week_adds_to_the_first_and_keeps_its_classes_in_place(weeks):
    root, second, _ = weeks
    record = stored(root / "second", "config.json")
    assert record["split"]["classes"] == ["blue", "green", "red", "amber"]
    assert coaching_jax.load(root / "second").predict([root / "new/amber/003.jpg"]) == ["amber"]
    assert record["split"]["labeled_per_class"] == [2, 4, 4, 3]
    assert (record["split"]["unlabeled"], record["split"]["test"], record["data"]["image_size"]) == (30, 14, 28)
    assert "4 new, 1 changed" in second.stdout and "New classes, after the earlier ones: 'amber'" in second.stdout
    assert "labeled/blue/000.jpg was 'blue', and is now 'green'" in second.stderr

    verdict = stored(root / "second", "results.json")["verdict"]
    assert (verdict["examples"], verdict["parent"]["examples"], verdict["parent"]["of_new_classes"]) == (14, 12, 2)
    assert verdict["parent"]["parent_top1"] == stored(root / "fit", "results.json")["test"]["top1"]
    assert "12 test images, which neither model learned from" in second.stdout and "The earlier model" in second.stdout


def test_the_third_week_has_all_labels_though_their_file_was_overwritten(weeks):
    root, _, third = weeks
    record = stored(root / "third", "config.json")
    assert record["split"]["classes"] == ["blue", "green", "red", "amber"]
    assert (record["split"]["labeled_per_class"], record["split"]["test"]) == ([2, 5, 4, 3], 14)
    assert (record["seed"], record["data"]["image_size"]) == (1, 28)
    assert "1 new, 0 changed" in third.stdout and "1 labeled images are test images too" in third.stderr
    assert not any("/test/" in row["path"] for row in predictions(root / "third"))
    assert stored(root / "third", "results.json")["verdict"]["parent"]["examples"] == 14


def test_a_correction_stands_when_an_earlier_source_is_given_again(weeks, tmp_path):
    root, *_ = weeks
    image = root / "labeled/blue/000.jpg"
    for source in ("labeled", "fit/predictions.csv"):
        assert label_of(listed(root / "third", root / source).table, image) == "green"
    assert label_of(listed(root / "third", write_labels(tmp_path / "a.csv", f"{image},blue")).table, image) == "blue"


def test_a_finished_fit_is_repeated_and_belongs_to_its_parent(weeks):
    root, _, third = weeks
    words = [f"--labeled={root / 'labels.csv'}", "--config.seed=1"]
    assert fit_from(root / "second", root / "third", *words).stdout == third.stdout
    fit_from(root / "fit", root / "third", *words).assert_refused("have changed")


def test_other_commands_find_the_images_of_all_weeks(weeks, tmp_path):
    root, *_ = weeks
    assert counts(list_own_images(str(root / "third"))) == [14, 29, 14]
    report = run_here("export", root / "third", "--format=safetensors", f"--output={tmp_path / 'model'}").json()
    assert report["compared_on"] == "14 test images" and report["classes"][-1] == "amber"


@pytest.mark.slow
def test_a_student_is_taught_on_the_images_of_all_weeks(weeks, tmp_path):
    root, *_ = weeks
    short = ["--config.student.arch=cnn2", "--config.student.init=none", "--config.steps=2"]
    result = run_here("distill", root / "third", f"--workdir={tmp_path}", *short)
    assert result.status == 0, result.stderr
    assert stored(tmp_path, "config.json")["split"]["labeled_per_class"] == [2, 5, 4, 3]
    assert counts(list_own_images(str(tmp_path))) == [14, 29, 14]
    fit_from(tmp_path, tmp_path.parent / "next").assert_refused("distilled student", root / "third")


def test_the_models_are_compared_only_on_images_that_neither_learned_from(root, monkeypatch):
    given = write_classes(root / "given", 1, seed=600)
    shutil.copy(root / "labeled/red/000.jpg", given / "red/was_labeled.jpg")
    shutil.move(root / "pool/red/000.jpg", given / "red/was_pooled.jpg")
    Image.open(root / "pool/blue/000.jpg").save(root / "pool/blue/000.jpg", quality=60)
    lines = [f"{file.relative_to(root)},{file.parent.name}" for file in given.glob("*/*")]
    test = write_labels(root / "test.csv", *lines, "pool/blue/000.jpg,blue")
    pools, fit_head = [], learning.fit_head
    monkeypatch.setattr(learning, "fit_head", lambda *arguments: pools.append(arguments[0]) or fit_head(*arguments))
    result = fit_from(root / "fit", root / "next", f"--test={test}", f"--unlabeled={root / 'test'}")
    assert result.status == 0, result.stderr
    verdict = stored(root / "next", "results.json")["verdict"]
    assert (verdict["examples"], verdict["parent"]["examples"], len(pools[0])) == (18, 15, 8 + 28)


def test_without_test_images_they_are_compared_on_new_labels_that_were_held_out(fit, tmp_path):
    labeled = write_classes(tmp_path / "labeled", 3)
    pool = write_classes(tmp_path / "pool", 2, seed=100)
    photo(1, (96, 96)).save(labeled / "red/photo.jpg")
    assert fit(labeled, tmp_path / "first", f"--unlabeled={pool}").status == 0
    second = fit_from(tmp_path / "first", tmp_path / "second", f"--labeled={pool}")
    assert "6 new, 0 changed" in second.stdout and "The two models cannot be compared" in second.stdout
    assert stored(tmp_path / "second", "config.json")["steps"] == 40

    new = write_classes(tmp_path / "new", 2, seed=200)
    shutil.move(new / "blue/000.jpg", new / "red/is_blue.jpg")
    photo(1, (96, 96)).rotate(2, Image.BILINEAR).save(new / "red/near_copy.jpg")
    assert fit_from(tmp_path / "second", tmp_path / "third", f"--labeled={new}").status == 0
    parent = stored(tmp_path / "third", "results.json")["verdict"]["parent"]
    assert (parent["new_labels"], parent["examples"]) == (7, 6)
    assert parent["top1"] == parent["parent_top1"] == pytest.approx(5 / 6)


def test_only_the_reviewed_rows_of_a_prediction_become_labels(root, monkeypatch):
    write_amber(write_classes(root / "new", 2, seed=700), 1, 800)
    monkeypatch.chdir(root)
    rows = read_csv(run_here("predict", "fit", "new", "--review").stdout)
    assert list(rows[0]) == list(predictions(root / "fit")[0]) and {row["reviewed"] for row in rows} == {"no"}
    (root / "reviews").mkdir()
    write_csv(file := root / "reviews/week.csv", rows)
    fit_from("fit", "next", f"--labeled={file}").assert_refused("no reviewed rows")
    rows[0] |= {"label": "amber"}
    write_csv(file, rows)
    fit_from("fit", "next", f"--labeled={file}").assert_refused("Set 'reviewed' to yes")
    rows[0] |= {"reviewed": "yes"}
    rows[1] |= {"reviewed": "x"}
    write_csv(file, rows)
    table = listed(root / "fit", file).table
    assert counts(table) == [11, 35, 12] and label_of(table, root / "new/amber/000.jpg") == "amber"


def test_a_review_of_several_ranks_takes_no_class_for_a_part(root):
    header = "path,label,confidence,label_2,confidence_2,reviewed,suggested"
    lines = ["pool/red/000.jpg,red,0.9,test,0.1,yes,red", "pool/red/001.jpg,red,0.9,train,0.1,yes,red"]
    assert counts(listed(root / "fit", write_labels(root / "a.csv", *lines, header=header)).table) == [11, 28, 12]


def test_a_model_without_reference_features_is_reviewed_without_novelty(trained, root):
    (row,) = read_csv(run_here("predict", trained, root / "pool/red/000.jpg", "--review", "--top=2").stdout)
    assert list(row) == ["path", "label", "confidence", "label_2", "confidence_2", "reviewed", "suggested"]


def test_a_folder_of_one_new_class_is_enough_and_a_respelled_one_is_refused(root):
    table = listed(root / "fit", write_amber(root / "new", 2, 0)).table
    assert table.classes == ("blue", "green", "red", "amber") and counts(table) == [11, 30, 12]
    with pytest.raises(UserError, match=r"Is 'Red' of .* the class 'red'"):
        listed(root / "fit", write_labels(root / "a.csv", "pool/red/000.jpg,Red"))


def test_a_newer_label_wins_for_a_copy_and_for_a_test_image(root):
    shutil.copy(root / "labeled/red/000.jpg", root / "copy.jpg")
    labels = write_labels(root / "labels.csv", "copy.jpg,blue", "labeled/red/001.jpg,red")
    found = listed(root / "fit", labels, test=write_labels(root / "test.csv", "test/red/000.jpg,green"))
    assert counts(found.table) == [9, 30, 12] and (
        found.lineage.changes.new_labels,
        found.lineage.changes.changed_labels,
    ) == (0, 2)
    assert [label_of(found.table, root / name) for name in ("copy.jpg", "test/red/000.jpg")] == ["blue", "green"]


def test_marks_last_from_week_to_week(root):
    lines = ["pool/red/000.jpg,red,random,", "pool/red/001.jpg,red,suggested,", "labeled/red/000.jpg,,,none_of_these"]
    page = write_labels(
        root / "page.csv", *lines, "pool/red/002.jpg,,,none_of_these", header="path,label,chosen,status"
    )
    second = fit_from(root / "fit", root / "second", f"--labeled={page}")
    assert "2 new, 0 changed, 1 withdrawn" in second.stdout
    table = listed(root / "second", write_labels(root / "a.csv", "pool/red/000.jpg,blue"), root).table
    assert counts(table) == [10, 27, 12]
    assert [table.paths[row] for row in np.flatnonzero(table.marked(Mark.RANDOM))] == [str(root / "pool/red/000.jpg")]


def test_a_deleted_or_replaced_file_is_counted_and_passes_on_no_label(root):
    (root / "labeled/red/000.jpg").unlink()
    (root / "test/red/000.jpg").unlink()
    tinted(COLOURS["red"], 999).save(root / "labeled/blue/000.jpg")
    result = fit_from(root / "fit", root / "next")
    assert "gone or changed: 2 labeled, 1 test." in result.stdout and "labeled/blue/000.jpg" in result.stderr
    assert stored(root / "next", "config.json")["split"]["labeled_per_class"] == [2, 3, 2]


@pytest.mark.parametrize("name", ["labeled", "pool", "test"])
def test_a_folder_that_moved_is_refused_until_its_new_place_is_given(name, root):
    moved = (root / name).rename(root / "archive")
    fit_from(root / "fit", root / "next").assert_refused("are gone or changed", "give their new place")
    assert counts(listed(root / "fit", unlabeled=moved).table) == [9, 30, 12]


def test_the_lines_of_images_that_are_gone_for_good_can_be_removed(root):
    shutil.rmtree(root / "test")
    file = root / "fit/images.jsonl"
    file.write_text("".join(line for line in file.read_text().splitlines(True) if "/test/" not in line))
    assert counts(listed(root / "fit").table) == [9, 30, 0]
    file.write_text(file.read_text()[:-9])
    fit_from(root / "fit", root / "next").assert_refused("images.jsonl is damaged")


def test_a_fit_that_moved_alone_finds_its_images(fitted, tmp_path):
    assert counts(listed(shutil.copytree(fitted, tmp_path / "fit")).table) == [9, 30, 12]


def test_what_cannot_be_a_parent_or_would_change_one_is_refused(root, trained):
    before = snapshot(root / "fit")
    for workdir in (root / "fit", root / "fit/inside"):
        fit_from(root / "fit", workdir).assert_refused("--workdir outside it")
    lines = [f"labeled/red/00{index}.jpg,blue" for index in range(3)]
    merged = f"--labeled={write_labels(root / 'a.csv', *lines)}"
    fit_from(root / "fit", root / "next", merged).assert_refused("'red'", "no label left")
    assert snapshot(root / "fit") == before
    for parent in (trained, root / "nothing", root / "fit/model.safetensors"):
        fit_from(parent, root / "next").assert_refused("holds no fit")
    (root / "fit/results.json").unlink()
    fit_from(root / "fit", root / "next").assert_refused("has not finished")
    assert not (root / "next").exists()


def test_only_typed_settings_that_suit_the_new_recipe_are_inherited(root):
    record = stored(root / "fit", "config.json")
    record["fit"]["typed"] += ["method.feedback_weight", "augment.cutout", "student.freeze"]
    record["student"]["freeze"] = record["teacher"]["freeze"] = "none"
    (root / "fit/config.json").write_text(json.dumps(record))
    parent = Parent.open(root / "fit", root / "next", has_test=False)
    assert with_inherited({}, parent).keys() == set(record["fit"]["typed"])
    other = {"student.freeze": "backbone", "method.name": "uda", "data.image_size": 14}
    assert with_inherited(other, parent) == other | {"student.init": record["student"]["init"]}


def test_the_columns_are_inherited_where_a_file_has_them(root):
    record = stored(root / "fit", "config.json")
    record["data"]["label_column"] = "colour"
    (root / "fit/config.json").write_text(json.dumps(record))
    both = write_labels(root / "a.csv", "pool/red/000.jpg,sharp,green", header="path,label,colour")
    for file in (both, write_labels(root / "b.csv", "pool/red/000.jpg,green")):
        assert label_of(listed(root / "fit", file).table, root / "pool/red/000.jpg") == "green"


def test_in_python_a_file_of_arrays_is_opened_again_and_bare_arrays_are_asked_for(backbone, tmp_path):
    def arrays(seed):
        return np.stack([np.asarray(tinted(colour, seed + n)) for n, colour in enumerate(COLOURS.values())])

    np.savez(tmp_path / "a.npz", images=arrays(0), labels=[5, 6, 7], test_images=arrays(10), test_labels=[5, 6, 7])
    config = {"student.init": f"hf:{backbone}", "data.image_size": 28}
    coaching_jax.fit(tmp_path / "a.npz", workdir=tmp_path / "first", config=config)
    more = (arrays(20), [5, 6, 1])
    second = coaching_jax.fit(more, start_from=tmp_path / "first", workdir=tmp_path / "second")
    assert second.classes == ("5", "6", "7", "1") and second.results["verdict"]["parent"]["examples"] == 3
    with pytest.raises(ValueError, match="given in Python"):
        coaching_jax.fit(start_from=tmp_path / "second")
    assert counts(listed(tmp_path / "second", more).table) == [6, 0, 3]


@pytest.mark.slow
def test_the_quality_and_the_classes_descriptions_are_inherited(fitted, fit, siglip, tmp_path, monkeypatch):
    read, text_kernel = [], fitting.text_kernel
    monkeypatch.setattr(fitting, "text_kernel", lambda model, texts: read.append(texts) or text_kernel(model, texts))
    classes = write_labels(tmp_path / "classes.csv", "red,a rose", header="label,description")
    assert fit(fitted.parent / "labeled", tmp_path / "first", siglip, f"--classes={classes}").status == 0
    new = write_amber(write_classes(tmp_path / "new", 1, 900), 2, 0)
    second = fit_from(tmp_path / "first", tmp_path / "second", f"--labeled={new}")
    assert read[1] == [*read[0], "a photo of amber."] and read[0][2] == "a photo of a rose."
    assert "Accuracy on 3 labeled images, cross-validated, which neither" in second.stdout
    assert stored(tmp_path / "second", "results.json")["verdict"]["parent"]["parent_top1"] == 1


def test_evaluate_scores_the_classes_that_the_model_has_and_names_the_others(root):
    before = run_here("evaluate", root / "fit", f"--test={root / 'test'}").json()
    result = run_here("evaluate", root / "fit", f"--test={write_amber(root / 'test', 2, 0)}")
    assert result.json() == before | {"left_out": {"amber": 2}} and "lacks: 'amber' (2)" in result.stderr
    only_new = write_amber(root / "new", 2, 0)
    run_here("evaluate", root / "fit", f"--test={only_new}").assert_refused("none of the classes", "'amber' (2)")
    (root / "test/red").rename(root / "test/Red")
    run_here("evaluate", root / "fit", f"--test={root / 'test'}").assert_refused("the class 'red'?")


def test_a_test_image_has_one_role(root):
    table = listed(root / "fit", labeled=root / "test", unlabeled=root).table
    assert counts(table) == [9, 30, 12] and all("/test/" in table.paths[row] for row in table.rows(Role.TEST))
