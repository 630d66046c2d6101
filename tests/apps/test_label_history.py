"""The rule for every change of the labeling page, against a model of what the label file must hold."""

import collections
import dataclasses
import itertools
import random

import pytest

from tests.apps.fit_files import write_csv
from tests.labeling import LocalServer, Tab, labels_in, saved
from tests.making import write_classes

pytestmark = pytest.mark.usefixtures("saves_settle_at_once")

STATUSES = ("skipped", "none_of_these")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("history") / "photos", 2)


@pytest.fixture
def file(photos, tmp_path):
    (tmp_path / "photos").symlink_to(photos)
    return tmp_path / "labels.csv"


@dataclasses.dataclass
class User:
    """One tab, and what the model knows of it."""

    tab: Tab
    saw: int = 0
    seen: dict = dataclasses.field(default_factory=dict)  # the truth at its last look, with its own changes since
    is_up_to_date: bool = False
    steps: list = dataclasses.field(default_factory=list)  # to undo: the truth before, and the truth after


class World:
    """`truth` maps ("image", name) to a label or a status, and ("class", name) to a key."""

    def __init__(self, file, seed):
        self.file = file
        self.chance = random.Random(seed)
        self.new_names = (f"class {number}" for number in itertools.count())
        self.truth = {("class", "a"): 0, ("class", "b"): 1}
        self.counts = collections.Counter()
        self.restart()

    def restart(self):
        self.server = LocalServer(self.file.parent / "photos", self.file, "a,b")
        self.users = [User(Tab(self.server)), User(Tab(self.server))]
        self.requests = []
        self.open_rows = None  # the spreadsheet is closed first, as the docs ask
        for user in self.users:
            self.look(user)

    def look(self, user):
        user.saw = user.tab.ask("state")["state"]["revision"]
        user.seen = dict(self.truth)
        user.is_up_to_date = True

    def label(self, user):
        images = self.chance.sample(range(len(self.server.names)), self.chance.choice([1, 1, 3]))
        value = self.chance.choice([*of_kind("class", user.seen) * 2, *STATUSES])
        wanted = {("image", self.server.names[image]): value for image in images}
        if value in STATUSES:
            self.send(user, wanted, "mark", images=images, status=value)
        else:
            view = self.chance.choice(["label", "guesses", "labels", "suspects"])
            self.send(user, wanted, "label", images=images, label=value, view=view)

    def add_class(self, user):
        name = next(self.new_names)
        self.send(user, {("class", name): self.free_key()}, "add", name=name)

    def change_class(self, user):
        if not (classes := of_kind("class", user.seen)):
            return
        old = self.chance.choice(classes)
        new = self.chance.choice([next(self.new_names), *(name for name in classes if name != old)])
        members = [subject for subject, value in self.truth.items() if value == old]
        wanted = {("class", old): None}
        if old not in user.seen.values() and self.chance.random() < 0.5:
            return self.send(user, wanted, "remove", name=old)
        wanted[("class", new)] = user.seen.get(("class", new), user.seen[("class", old)])
        self.send(user, wanted | dict.fromkeys(members, new), "rename", name=old, new=new)

    def undo(self, user):
        if not user.steps:
            assert user.tab.state["undo"] is None and user.tab.undo()
            return
        before, after, is_latest = user.steps.pop()
        refusal = self.record(user, "undo", user.tab.undo())
        assert not (refusal and is_latest), refusal
        if not refusal:
            assert {subject: self.truth.get(subject) for subject in after} == after, "It erased a newer change."
            self.update(user, before)

    def repeat(self, _):
        if self.requests:
            tab, request, refusal = self.chance.choice(self.requests[-8:])
            assert tab.ask("change", **request).get("refusal") == refusal

    def use_spreadsheet(self, _):
        """It opens the file, or saves the copy that it has open, perhaps with an edit."""
        if self.open_rows is None or self.chance.random() < 0.3:
            self.open_rows = saved(self.file)
        elif self.open_rows:
            if self.chance.random() < 0.6:
                row = self.chance.choice(self.open_rows)
                row |= {"label": next(self.new_names), "status": ""}
                image = row["path"].split("photos/")[-1]
                self.update(None, {("image", image): row["label"], ("class", row["label"]): self.free_key()})
            self.chance.shuffle(self.open_rows)
            write_csv(self.file, self.open_rows)
            self.counts["spreadsheet"] += 1

    def send(self, user, wanted, kind, **body):
        refusal = self.record(user, kind, user.tab.change(kind, saw=user.saw, **body))
        assert not (refusal and user.is_up_to_date), refusal
        if not refusal:
            before = {subject: self.truth.get(subject) for subject in wanted}
            assert before == {subject: user.seen.get(subject) for subject in wanted}, "It overwrote what it never saw."
            self.update(user, wanted)
            user.steps.append([before, wanted, True])

    def record(self, user, kind, refusal):
        self.requests.append((user.tab, user.tab.last_request, refusal))
        self.counts[kind, bool(refusal)] += 1
        return refusal

    def update(self, author, change):
        self.truth = with_change(self.truth, change)
        for user in self.users:
            if user is author:
                user.seen = with_change(user.seen, change)
                continue
            user.is_up_to_date = False
            for step in user.steps:
                step[-1] = False

    def free_key(self):
        return next(key for key in itertools.count() if key not in self.truth.values())

    def check(self):
        keys = Tab(self.server).keys()  # any request makes the server read the spreadsheet's save
        on_disk = {
            ("image", row["path"].split("photos/")[-1]): row["label"] or row["status"] for row in saved(self.file)
        }
        on_disk = {subject: value for subject, value in on_disk.items() if value}
        assert on_disk | {("class", name): key for name, key in keys.items()} == self.truth
        assert set(on_disk.values()) <= {*keys, *STATUSES}


def of_kind(kind, truth):
    return [name for each, name in truth if each == kind]


def with_change(truth, change):
    return {subject: value for subject, value in (truth | change).items() if value is not None}


@pytest.mark.parametrize("seed", [0, 1, 6, 42])
def test_the_file_holds_exactly_the_changes_that_were_acknowledged_and_not_taken_back(seed, file):
    world = World(file, seed)
    weights = {
        world.label: 20,
        world.look: 10,
        world.undo: 14,
        world.add_class: 3,
        world.change_class: 7,
        world.repeat: 6,
        world.use_spreadsheet: 8,
        lambda _: world.restart(): 1,
    }
    for action in world.chance.choices(list(weights), weights.values(), k=400):
        action(world.chance.choice(world.users))
        world.check()
    for kind in ("label", "mark", "rename", "undo"):
        assert world.counts[kind, False] and world.counts[kind, True], "Each was both saved and refused."
    assert world.counts["spreadsheet"]


def test_a_class_is_not_taken_from_under_another_tabs_label(photos, file):
    server = LocalServer(photos, file, "a")
    first, second = Tab(server), Tab(server)
    first.change("add", name="b")
    second.label(0, "b")
    assert "has labels" in first.undo() and "has labels" in first.change("remove", name="b")
    first.change("rename", name="a", new="c")
    assert "no class 'a' now" in second.label(1, "a")
    assert list(labels_in(file).values()) == ["b"]


def test_a_change_that_was_taken_back_is_in_nobodys_way(photos, file):
    server = LocalServer(photos, file, "a,b")
    first, second = Tab(server), Tab(server)
    first.label(0, "a")
    second.ask("state")
    assert not second.label(0, "b") and not second.undo() and not first.undo()
    assert saved(file) == []


def test_a_reserved_image_from_a_grid_is_scored_only_once_its_draw_has_come(photos, file):
    server = LocalServer(photos, file, "a")
    first, second = server.session.folder.strategy.draws
    tab = Tab(server)
    tab.label(first, "a", view="outliers")
    assert [row["chosen"] for row in saved(file)] == ["suggested"]
    tab.label(second, "a")
    assert [row["chosen"] for row in saved(file)] == ["random", "random"]
    tab.undo()
    assert [row["chosen"] for row in saved(file)] == ["suggested"]


def test_two_tabs_share_the_last_images_and_a_closed_one_gives_its_own_back(photos, file):
    server = LocalServer(photos, file)
    tabs = [Tab(server) for _ in range(4)]
    queues = [tab.ask("next", held=[], unsaved=[]) for tab in tabs]
    assert len({card["image"] for queue in queues for card in queue["cards"][:2]}) == 6
    assert not queues[3]["cards"] and "another tab" in queues[3]["empty"]
    tabs[0].ask("leave")
    assert tabs[3].ask("next", held=[], unsaved=[])["cards"] == queues[0]["cards"][:2]
