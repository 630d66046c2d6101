"""Writes a table of images as each tool exports it. `parts` is {"train" or "test": {file name: (bytes, label)}}."""

import csv
import json
import re
from xml.etree import ElementTree

LAYOUTS = {}


def layout(write):
    LAYOUTS[write.__name__] = write
    return write


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())


def put_all(folder, images):
    for name, (content, _) in images.items():
        put(folder / name, content)


def put_csv(file, rows):
    with file.open("w", newline="", encoding="utf-8") as opened:
        csv.writer(opened).writerows(rows)


def class_folders(root, parts, names=None, no_label="unlabeled"):
    for part, images in parts.items():
        for name, (content, label) in images.items():
            put(root / (names or {}).get(part, part) / (label or no_label) / name, content)


def stem(name):
    return name.rpartition(".")[0]


@layout
def plain(root, parts):
    class_folders(root, parts)


@layout
def kaggle_folders(root, parts):
    class_folders(root / "archive", parts, {"train": "Training", "test": "Testing"})


@layout
def kaggle_doubled_folders(root, parts):
    class_folders(root, parts, {"train": "seg_train/seg_train", "test": "seg_test/seg_test"})


@layout
def kaggle_ids(root, parts):
    for part, images in parts.items():
        put_all(root / f"{part}_images", images)
        put_csv(
            root / f"{part}.csv", [("image_id", "label"), *((stem(name), label) for name, (_, label) in images.items())]
        )
    put_csv(root / "sample_submission.csv", [("image_id", "label"), ("a", "b")])


@layout
def roboflow_folders(root, parts):
    class_folders(root, parts, {"test": "valid"}, "Unlabeled")
    put(root / "README.roboflow.txt", "Exported.")


@layout
def roboflow_columns(root, parts):
    classes = sorted({label for images in parts.values() for _, label in images.values() if label})
    for part, images in parts.items():
        put_all(root / part, images)
        rows = [(name, *(int(label == each) for each in classes)) for name, (_, label) in images.items()]
        put_csv(root / part / "_classes.csv", [("filename", *(f" {name}" for name in classes)), *rows])


@layout
def cvat_imagenet(root, parts):
    class_folders(root, parts, no_label="no_label")


@layout
def cvat_xml(root, parts):
    for part, images in parts.items():
        put_all(root / part / "images", images)
        annotations = ElementTree.Element("annotations")
        for number, (name, (_, label)) in enumerate(images.items()):
            image = ElementTree.SubElement(annotations, "image", id=str(number), name=name)
            if label:
                ElementTree.SubElement(image, "tag", label=label, source="manual")
        put(root / part / "annotations.xml", ElementTree.tostring(annotations, "utf-8"))


@layout
def fiftyone_tree(root, parts):
    class_folders(root, parts, no_label="_unlabeled")


@layout
def fiftyone_json(root, parts):
    for part, images in parts.items():
        put_all(root / part / "data", images)
        classes = sorted({label for _, label in images.values() if label})
        labels = {stem(name): classes.index(label) if label else None for name, (_, label) in images.items()}
        put(root / part / "labels.json", json.dumps({"classes": classes, "labels": labels}))


@layout
def label_studio_json(root, parts):
    for part, images in parts.items():
        put_all(root / part, images)
        tasks = []
        for number, (name, (_, label)) in enumerate(images.items()):
            result = [{"from_name": "choice", "type": "choices", "value": {"choices": [label]}}]
            uploaded = re.sub(r"[^\w.-]", "", name.replace(" ", "_"))
            data = {"image": f"/data/upload/1/{number:08x}-{uploaded}"}
            tasks.append({"id": number, "data": data, "annotations": [{"result": result}] if label else []})
        put(root / part / "labels.json", json.dumps(tasks))


@layout
def label_studio_csv(root, parts):
    for part, images in parts.items():
        put_all(root / part / "photos", images)
        rows = [(1, label, 7, f"/data/local-files/?d=photos/{name}", 2.5) for name, (_, label) in images.items()]
        put_csv(root / f"{part}.csv", [("annotator", "choice", "id", "image", "lead_time"), *rows])


@layout
def hugging_face_csv(root, parts):
    for part, images in parts.items():
        put_all(root / part, images)
        put_csv(
            root / part / "metadata.csv",
            [("file_name", "label"), *((name, label) for name, (_, label) in images.items())],
        )


@layout
def hugging_face_lines(root, parts):
    for part, images in parts.items():
        put_all(root / "data" / part, images)
        lines = [json.dumps({"file_name": name, "label": label}) for name, (_, label) in images.items()]
        put(root / "data" / part / "metadata.jsonl", "\n".join(lines))
