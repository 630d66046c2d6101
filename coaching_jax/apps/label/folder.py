"""The folder's images by number, as the page and the worker know them. The label file knows them by path."""

from typing import Any

from coaching_jax.apps.label.label_sheet import BLANK, Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links


class Folder:
    def __init__(self, table: ImageTable, store: LabelStore) -> None:
        self.names = table.paths
        self.paths = [past_links(path) for path in table.whole_paths()]
        self.number_of = {path: image for image, path in enumerate(self.paths)}
        self.strategy = QueryStrategy(self.names)
        self._store = store

    def entry(self, image: int) -> Entry:
        return self._store.entries.get(self.paths[image], BLANK)

    def entries(self) -> dict[int, Entry]:
        """Returns the entries of the images in this folder. The file may have others."""
        return {self.number_of[path]: entry for path, entry in self._store.entries.items() if path in self.number_of}

    def checked(self, image: Any) -> int:
        if type(image) is not int or not 0 <= image < len(self.paths):
            raise UserError(f"There is no image {image!r}.")
        return image
