"""Shards as their writers make them, `coaching data`, and the stream of images that training gets from them."""

import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile

import fsspec
import numpy as np
import pytest
from PIL import Image

from coaching_jax.data import images, opening
from coaching_jax.data.images import frame
from coaching_jax.data.opening import open_source
from coaching_jax.data.roles import open_pool
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.shards import index
from coaching_jax.data.splits import split
from coaching_jax.support.errors import UserError
from tests.data.reading import read_part
from tests.making import encoded, photo, write_classes, write_data_set
from tests.running import overrides, rows, run_here, snapshot, stored


def plain(number):
    """An image that tells its number, however it is cropped."""
    return encoded(Image.new("RGB", (30, 20), (number % 32 * 8, number // 32 * 8, 90)), quality=100, subsampling=0)


def numbers(pixels):
    red, green, _ = np.round(pixels.mean(axis=(1, 2)) / 8).astype(int).T
    return (red + 32 * green).tolist()


def write_tfrecord(path, examples):
    """With TensorFlow's own writer."""
    from coaching_jax.data.tf import tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for features in examples:
            example = tf.train.Example()
            for key, value in features.items():
                feature = example.features.feature[key]
                (feature.int64_list if isinstance(value, int) else feature.bytes_list).value.append(value)
            writer.write(example.SerializeToString())


def write_classic(folder, shards=10, each=4, image=plain, label=lambda number: number % 2 + 1):
    folder.mkdir(exist_ok=True)
    for shard in range(shards):
        records = [
            {"image/encoded": image(n), "image/class/label": label(n)} for n in range(shard * each, (shard + 1) * each)
        ]
        write_tfrecord(folder / f"train-{shard:05d}-of-{shards:05d}", records)
    return folder


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for number in members:
            for name, content in ((f"{number:09d}.jpg", plain(number)), (f"{number:09d}.json", b"{}")):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def settings_of(folder, **changes):
    shared = {"image_size": 8, "num_classes": 2, "split": "ordered", "num_labeled": "20%", "num_validation": "10%"}
    return DataSettings(path=str(folder), **shared | changes)


def batches(source, first_step, count, sampler=None):
    return list(itertools.islice(source.feed(sampler or Sampler(0, 4, 6), first_step), count))


@pytest.fixture
def classic(tmp_path):
    return write_classic(tmp_path / "shards [1]")


def test_percentages_take_the_papers_shards(tmp_path):
    train = read_part(write_classic(tmp_path, shards=1024, each=1, image=lambda number: b"unread"), num_classes=2)
    for percentage, shards in (("10%", 102), ("20%", 204), ("0.5%", 5)):
        parts = split(train, settings_of(tmp_path, num_labeled=percentage, num_validation="2%"))
        assert parts.labeled.tolist() == list(range(shards))
        assert parts.validation.tolist() == list(range(1004, 1024)) and parts.pool.tolist() == list(range(1004))


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_the_stream_holds_the_right_images_with_the_right_labels(container, classic, tmp_path):
    (extra := tmp_path / "extra").mkdir()
    for shard, members in enumerate((range(100, 101), range(101, 106))):
        if container == "tar":
            write_tar(extra / f"{shard:05d}.tar", members)
        else:
            write_tfrecord(extra / f"{shard:05d}.tfrecord", [{"jpg": plain(n), "key": b"%d" % n} for n in members])
    source = open_source(settings_of(classic, unlabeled=str(extra)), inception=True)
    one_pass = batches(source, 0, 7)
    assert sorted(n for batch in one_pass for n in numbers(batch["unlabeled"])) == [*range(36), *range(100, 106)]
    assert sorted(n for batch in one_pass[:2] for n in numbers(batch["labeled"])) == list(range(8))
    for batch in one_pass:
        assert batch["labeled"].dtype == np.uint8
        assert batch["labels"].tolist() == [number % 2 for number in numbers(batch["labeled"])]
    ((pixels, labels),) = source.evaluation_sets["validation"].batches(6, slice(0, 6))
    assert (numbers(pixels[:4]), labels.tolist()) == ([36, 37, 38, 39], [0, 1, 0, 1, -1, -1])


def test_crops_vary_and_depend_on_the_step_alone(tmp_path):
    source = open_source(settings_of(write_classic(tmp_path, image=lambda number: encoded(photo()))), inception=True)
    later = batches(source, 400_000, 3)[-1]
    assert len({image.tobytes() for image in later["unlabeled"]}) == 6
    shares = [batches(source, 400_002, 1, Sampler(0, 4, 6, number, 2))[0] for number in range(2)]
    for name, array in later.items():
        np.testing.assert_array_equal(np.concatenate([share[name] for share in shares]), array)


def test_a_damaged_image_is_named_counted_and_replaced(tmp_path):
    odd = {
        2: plain(2)[:-200],
        4: encoded(images.decode(plain(4)), "PNG"),
        5: encoded(images.decode(plain(5)).convert("CMYK")),
    }
    source = open_source(settings_of(write_classic(tmp_path, image=lambda n: odd.get(n) or plain(n))), inception=True)
    one_pass = batches(source, 0, 2)
    assert sorted(n for batch in one_pass for n in numbers(batch["labeled"])) == [0, 1, 3, 3, 4, 5, 6, 7]
    assert all(batch["labels"].tolist() == [number % 2 for number in numbers(batch["labeled"])] for batch in one_pass)
    assert source.counts() == {"damaged_images": 1}
    (name,) = run_here("data", "check", tmp_path, "--num-classes=2").json()["train"]["damaged"]
    assert "train-00000-of-00010 at byte" in name


def test_too_many_damaged_images_stop_the_stream(tmp_path):
    source = open_source(
        settings_of(write_classic(tmp_path, image=lambda n: plain(n) if n < 8 else b"\xff\xd8\xff")), True
    )
    with pytest.raises(UserError, match="Too many images"):
        batches(source, 0, 6)


def cut_between_records(path):
    content = path.read_bytes()
    path.write_bytes(content[: int.from_bytes(content[:8], "little") + 16])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "is cut"),
        (cut_between_records, "is cut"),
    ],
)
@pytest.mark.parametrize("writer", ["converter", "ours"])
def test_a_bad_shard_is_refused_by_name_before_training(writer, damage, message, tmp_path):
    folder = tmp_path / "shards"
    if writer == "ours":
        run_here("data", "shard", write_data_set(tmp_path / "data"), f"--output={folder}", "--shards=10").json()
    else:
        write_classic(folder)
    read_part(folder, num_classes=2)  # a cached index must not hide the damage
    damage(folder / "train-00003-of-00010")
    changes = overrides(data__path=folder, data__num_classes=2)
    run_here("train", "--config=imagenet10", *changes, f"--workdir={tmp_path / 'run'}").assert_refused(
        f"00003-of-00010 {message}"
    )


@pytest.mark.parametrize("stray", [0, 3])
def test_a_label_outside_the_classes_is_refused_by_name(stray, tmp_path):
    write_classic(tmp_path, label=lambda number: stray if number == 21 else 1)
    with pytest.raises(UserError, match=f"train-00005-of-00010 at byte .* has the label {stray}"):
        read_part(tmp_path, num_classes=2)


def test_cut_and_missing_img2dataset_shards_are_refused(tmp_path):
    write_tar(tmp_path / "00000.tar", range(3))
    whole = (tmp_path / "00000.tar").read_bytes()
    with tarfile.open(tmp_path / "00000.tar") as archive:
        second_image = archive.getmembers()[2]
    for length in (second_image.offset, second_image.offset_data + 9):
        (tmp_path / "00000.tar").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"00000\.tar is cut"):
            open_pool(tmp_path)
    (tmp_path / "00000.tar").write_bytes(whole)
    (tmp_path / "00000_stats.json").write_text('{"count": 9, "successes": 4}')
    with pytest.raises(UserError, match="3 of its 4 records"):
        open_pool(tmp_path)
    write_tar(tmp_path / "00002.tar", range(3))
    with pytest.raises(UserError, match=r"00001\.tar is missing"):
        open_pool(tmp_path)


def test_a_bucket_is_indexed_once_and_read_in_runs(classic, tmp_path, monkeypatch):
    """fsspec's file system in memory stands in for the bucket."""
    bucket = fsspec.filesystem("memory")
    for file in classic.iterdir():
        bucket.pipe_file(f"/bucket/{file.name}", file.read_bytes())
    read_part("memory://bucket", num_classes=2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    monkeypatch.delattr(index, "_scan")
    train, requests, fetch = read_part("memory://bucket", num_classes=2), [], bucket.cat_file
    monkeypatch.setattr(
        type(bucket), "cat_file", lambda _, *range, **options: requests.append(range) or fetch(*range, **options)
    )
    assert train.read([4, 5, 6, 7, 8, 2]) == [plain(number) for number in (4, 5, 6, 7, 8, 2)]
    assert len(requests) == 3


def test_tfds_is_imported_before_any_thread_starts(classic, tmp_path):
    """While it is being imported, Pillow's imports fail on every other thread."""
    program = (
        "import sys, concurrent.futures as futures\n"
        "from coaching_jax.cli.main import main\n"
        "futures.ThreadPoolExecutor.map = lambda *_: sys.exit(9 if 'tensorflow_datasets' in sys.modules else 8)\n"
        "main()"
    )
    photos = write_data_set(tmp_path / "photos")
    for words in (["check", classic], ["shard", photos, f"--output={tmp_path / 'shards'}"]):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        assert subprocess.run([sys.executable, "-c", program, "data", *words], env=environment).returncode == 9


def test_folders_too_large_for_the_device_are_streamed_upright(tmp_path, monkeypatch):
    upright, exif = photo(size=(16, 16)), Image.Exif()
    exif[0x0112] = 6
    for name in "ab":
        (tmp_path / "train" / name).mkdir(parents=True)
        upright.transpose(Image.Transpose.ROTATE_90).save(
            tmp_path / "train" / name / "phone.jpg", exif=exif, quality=100, subsampling=0
        )
    monkeypatch.setattr(opening, "MAX_ARRAY_BYTES", 100)
    (batch,) = batches(open_source(DataSettings(path=str(tmp_path), image_size=16)), 0, 1)
    assert abs(batch["labeled"] - np.asarray(upright, float)).max() < 6


def test_data_shard_keeps_images_and_labels_and_carries_on(tmp_path):
    data, output = write_data_set(tmp_path / "data"), tmp_path / "shards"
    photo().save(data / "train/red/other.png")
    (data / "train/red/empty.jpg").touch()
    command = ["data", "shard", data, f"--output={output}", "--shards=5"]
    report = run_here(*command).json()
    assert (report["train"], report["test"]["images"], report["skipped"]) == (
        {"shards": 5, "images": 37},
        9,
        {"damaged": 1},
    )
    train = read_part(output)
    label_of = dict(zip(train.read(range(37)), train.labels, strict=True))
    assert all(train.classes[label_of[file.read_bytes()]] == file.parent.name for file in data.glob("train/*/0*.jpg"))
    assert set(train.labels[:4]) == set(train.labels[-4:]) == {0, 1, 2}

    whole = snapshot(output)
    (output / "train-00004-of-00005").unlink()
    (output / "shards.json").write_text(json.dumps(json.loads(whole[output / "shards.json"]) | {"complete": False}))
    with pytest.raises(UserError, match="has not finished"):
        read_part(output)
    assert run_here(*command).json() == report
    run_here(*command, "--shards=6").assert_refused("other images")
    run_here(*command, f"--output={data}").assert_refused("not empty")
    assert snapshot(output) == whole


def test_tensorflow_reads_our_shards(tmp_path):
    from coaching_jax.data.tf import tf

    run_here("data", "shard", write_data_set(tmp_path / "data"), f"--output={tmp_path / 'shards'}").json()
    records = tf.data.TFRecordDataset(str(tmp_path / "shards/train-00000-of-00001")).as_numpy_iterator()
    labels = [tf.train.Example.FromString(r).features.feature["image/class/label"].int64_list.value[0] for r in records]
    assert sorted(labels) == [1] * 12 + [2] * 12 + [3] * 12


def test_data_check_reports_balance_damage_and_duplicates(tmp_path):
    data = write_data_set(tmp_path, train=3)
    shutil.copy(data / "train/red/000.jpg", data / "train/red/copy.jpg")
    Image.open(data / "train/blue/001.jpg").save(data / "test/blue/leak.png")
    (data / "train/green/000.jpg").write_bytes(b"<html>")
    report = run_here("data", "check", data).json()
    assert report["train"]["per_class"] == {"blue": 3, "green": 2, "red": 4}
    assert report["train"]["damaged"] == {str(data / "train/green/000.jpg"): "not an image"}
    assert report["train"]["duplicates"]["first"] == [
        [str(data / "train/red/copy.jpg"), str(data / "train/red/000.jpg")]
    ]
    assert report["test"]["also_in_train"]["first"] == [
        [str(data / "test/blue/leak.png"), str(data / "train/blue/001.jpg")]
    ]


@pytest.mark.slow
def test_the_high_data_recipe_from_shards_to_another_image_size(tmp_path):
    data = write_data_set(tmp_path / "data")
    run_here("data", "shard", data, f"--output={tmp_path / 'labeled'}", "--shards=6").json()
    pool = write_classes(tmp_path / "pool", 3, seed=700)
    run_here("data", "shard", pool, "--unlabeled", f"--output={tmp_path / 'unlabeled'}").json()
    small = overrides(data__path=tmp_path / "labeled", data__image_size=16, augment__ops="none", batch_size=8, steps=30)
    small += overrides(student__arch="wrn10_1", student__lr=0.05, teacher__arch="cnn4", teacher__lr=0.01, log_every=10)
    first = [*small, "--config.student.arch=cnn4", f"--workdir={tmp_path / 'first'}"]
    run_here("train", "--config=imagenet_openimages:supervised", *first).json()
    changes = overrides(teacher__init=tmp_path / "first", data__unlabeled=tmp_path / "unlabeled", remat=True)
    result = run_here("train", "--config=imagenet_openimages", *small, *changes, f"--workdir={tmp_path / 'coached'}")
    assert "30 labeled, 9 unlabeled, 6 validation, 9 test" in result.stderr
    assert rows(tmp_path / "coached")[-1]["student_loss"] < rows(tmp_path / "coached")[0]["student_loss"]
    assert result.json()["test"]["top1"] == 1
    larger = run_here("evaluate", tmp_path / "coached", "--image-size=23").json()
    assert larger["top1"] == 1 and larger["loss"] != result.json()["test"]["loss"]
    assert run_here("report", tmp_path / "coached", f"--output={tmp_path / 'page.html'}").status == 0
    assert (tmp_path / "page.html").read_text().count("data:image/png") == 3 * 9  # its views, with Inception's crop


def test_a_small_image_is_enlarged_alike_in_training_and_in_evaluation():
    from coaching_jax.data.tf.pipeline import Cropper

    image = np.random.default_rng(0).integers(80, 176, (8, 8, 3), np.uint8)
    bicubic = np.asarray(Image.fromarray(image).resize((56, 56), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(frame(Image.fromarray(image), Framing(56)), bicubic)
    np.testing.assert_allclose(Cropper(Framing(56), inception=False).crop(image, np.zeros(2, int)), bicubic, atol=1.5)


@pytest.mark.slow
def test_self_training_ranks_a_streamed_pool_once_and_draws_only_what_it_chose(tmp_path, monkeypatch):
    from coaching_jax.data.streamed import StreamedSource

    drawn, feed = {True: [], False: []}, StreamedSource.feed

    def watched(source, sampler, first_step):
        for fed in feed(source, sampler, first_step):
            drawn[sampler.in_order] += [*fed.get("unlabeled_index", ())]
            yield fed

    monkeypatch.setattr(StreamedSource, "feed", watched)
    changes = overrides(data__path=write_data_set(tmp_path / "data"), data__num_labeled=6, data__num_validation=0)
    changes += overrides(steps=30, augment__ops="none", augment__crop="inception", unlabeled_batch_size=8)
    command = ["train", "--config=digits:self_training", *changes, "--config.method.images_per_class=4"]
    run_here(*command, f"--workdir={tmp_path / 'run'}").json()
    chosen = stored(tmp_path / "run")["state/memory/chosen"]
    assert drawn[True] == [*range(36), *range(4)]
    assert (chosen // 12).tolist() == [[0] * 4, [1] * 4, [2] * 4] and set(drawn[False]) == set(chosen.ravel())
