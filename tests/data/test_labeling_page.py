"""The labeling page opens its folder as the fit will, and never sees an image that its label file holds out."""

import shutil

import pytest

from coaching_jax.apps.label import serving
from coaching_jax.apps.label.label_sheet import Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.data.settings import Columns
from coaching_jax.support.errors import UserError
from tests.data import formats
from tests.data.exporting import put
from tests.data.test_cases import fit_counts, only, put_images
from tests.running import run_here

ROWS = "path,label,split\n0.png,a,train\n1.png,b,\n2.png,a,test\n3.png,,test\n4.png,b,val\n5.png,,unlabeled\n"


@pytest.fixture
def file(tmp_path):
    put_images(tmp_path, [f"{number}.png" for number in range(7)])
    shutil.copy(tmp_path / "2.png", tmp_path / "copy.png")
    put(tmp_path / "labels.csv", ROWS)
    return tmp_path / "labels.csv"


def test_neither_the_page_nor_its_model_gets_a_held_out_image_or_a_copy(file, monkeypatch):
    def refuse_with_paths(arguments, table, *_):
        raise UserError(f"The worker got {' '.join(table.paths)}.")

    monkeypatch.setattr(serving, "WorkerProcess", refuse_with_paths)
    command = ["label", file.parent, f"--labels={file}", "--no-browser"]
    run_here(*command).assert_refused("The worker got 0.png 1.png 5.png 6.png.", "4 passed over")
    put(file, "path,label,split\n2.png,a,test\n")
    run_here(*command).assert_refused("The worker got 0.png 1.png 3.png 4.png 5.png 6.png.")


def test_a_new_label_is_a_training_label(file):
    store = LabelStore(file, Columns())
    assert fit_counts(file, file.parent) == (3, 3, 1)
    store.change({str(file.parent / name): Entry("a", "random") for name in ("5.png", "6.png")})
    assert fit_counts(file, file.parent) == (5, 1, 1)


def test_a_row_that_becomes_a_test_row_stops_the_labeling(file, saves_settle_at_once):
    store = LabelStore(file, Columns())
    put(file, ROWS.replace("0.png,a,train", "0.png,a,test"))
    with pytest.raises(UserError, match="Start `coaching label` again"):
        store.merge_other_saves()


def test_a_folder_in_another_format_is_refused(tmp_path):
    folder = formats.idx(tmp_path / "idx", only("train"))
    run_here("label", folder, f"--labels={tmp_path / 'labels.csv'}").assert_refused("not a folder of image files")
