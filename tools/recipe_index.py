"""Prints configs/index.json, from which `llm recipes` answers without building every model."""

import json

from llm import load_recipe
from llm.config import loader
from llm.planning.counts import training_budget
from llm.pretrained.settings import CONTINUE


def text() -> str:
    recipes = {name: load_recipe(name) for name in loader.bundled_recipes() if name != CONTINUE}
    entries = [
        {"name": name, "family": recipe.model.family, "parameters": training_budget(recipe)["parameters"]}
        for name, recipe in recipes.items()
    ]
    entries.sort(key=lambda entry: (entry["name"].rsplit("-", 1)[0], entry["parameters"]))
    entries.insert(0, {"name": CONTINUE, "family": "any", "parameters": None})
    return "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"


if __name__ == "__main__":
    print(text(), end="")
