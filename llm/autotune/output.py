"""The tuned recipe: a file that extends the given one, with the overrides and the winner's settings."""

import logging
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from llm import failures, schema, storage
from llm.autotune import space
from llm.errors import UserError, expand_home, local_path
from llm.experiment.load import load_recipe
from llm.experiment.recipe import RECIPE_FILE, Recipe
from llm.experiment.settings import quietly
from llm.schema.base import is_table

log = logging.getLogger(__name__)


class Output:
    """Made before the race, so that a file that cannot be written wastes no time."""

    def __init__(self, out: str, source: str, overrides: Sequence[str], recipe: Recipe) -> None:
        self.path, self._recipe = local_path(out), recipe
        if os.path.lexists(self.path):
            raise UserError(f"{out} exists. Choose another --out, or delete it.")
        if "://" in source:
            raise UserError(
                f"A file cannot extend {source}. Copy the run's folder here, without checkpoints."
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._parent = _reference(source, self.path.parent)
        self._keys = [text.partition("=")[0].strip() for text in overrides]
        # A run can know more than its recipe says, and a path can start elsewhere when a link leads to it.
        self._keys += self._differences()
        if differences := self._differences():
            raise UserError(f"A file that extends {source} cannot say these overrides of {differences[0]}.")

    def write(self, settings: space.Settings, comment: str) -> None:
        overrides = space.as_overrides(settings)
        text = self._text(schema.amend(self._recipe, overrides), [*self._keys, *settings])
        found = f"The fastest settings are: {' '.join(overrides)}"
        if os.path.lexists(self.path):
            raise UserError(f"{self.path} has appeared meanwhile, and is left as it is. {found}")
        try:
            storage.write(self.path, f"# {' '.join(comment.split())}\n{text}".encode())
        except OSError:
            log.warning("The recipe could not be written. %s", found)
            raise

    def _text(self, recipe: Recipe, keys: Sequence[str]) -> str:
        values, layer = recipe.model_dump(mode="json"), {"extends": self._parent}
        for key in keys:
            _copy(values, layer, _whole(key).split("."))
        return yaml.safe_dump(layer, sort_keys=False, allow_unicode=True)

    def _differences(self) -> list[str]:
        """The keys in which the file, read back, is not the recipe."""
        draft = self.path.with_name(f".{uuid.uuid4().hex[:8]}.yaml")
        try:
            with failures.explained(str(self.path)), quietly():
                draft.write_bytes(self._text(self._recipe, self._keys).encode())
                ours, theirs = (schema.flatten(x.model_dump()) for x in (self._recipe, load_recipe(draft)))
        finally:
            draft.unlink(missing_ok=True)
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _reference(source: str, folder: Path) -> str:
    """What a file in `folder` must write after `extends`."""
    bundled = {f"{path.parent.name}/{path.stem}" for path in schema.BUNDLED.glob("*/*.yaml")}
    if source in (*schema.bundled_recipes(), *bundled):
        return source
    path = Path(expand_home(source))
    path = path / RECIPE_FILE if path.is_dir() else path
    relative = os.path.relpath(path, folder)
    if not ((folder / relative).is_file() and (folder / relative).samefile(path)):
        return os.path.abspath(path)
    return relative if relative.startswith("..") else f"./{relative}"


def _whole(key: str) -> str:
    """A file replaces a table, such as the corpora, where an override edits it."""
    tables = (name for name, field in schema.fields(Recipe) if is_table(field.annotation))
    return next((name for name in tables if key.startswith(f"{name}.")), key)


def _copy(values: dict[str, Any], layer: dict[str, Any], key: list[str]) -> None:
    name, *rest = key
    if rest and isinstance(values[name], dict):
        _copy(values[name], layer.setdefault(name, {}), rest)
    else:
        layer[name] = values[name]
