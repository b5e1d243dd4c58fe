"""What is checked of a sweep's data before any of it runs."""

import logging
from collections.abc import Mapping, Sequence

from llm.data.corpus import Corpus, open_all
from llm.data.stream import open_corpora
from llm.errors import UserError
from llm.experiment.course import Past
from llm.experiment.feeding import make_feed
from llm.experiment.inputs import matching_tokenizer
from llm.experiment.recipe import Recipe
from llm.experiment.shares import Share, shares_of
from llm.scaling import comparing
from llm.scaling.config import Sweep
from llm.scaling.design import Trial
from llm.scaling.folder import Entry

log = logging.getLogger(__name__)

_FEW_STEPS = 100


class Data:
    """Opens each corpus once."""

    def __init__(self) -> None:
        self._opened: dict[str, Corpus] = {}

    def corpora(self, recipe: Recipe) -> dict[str, Corpus]:
        paths = {name: entry.path for name, entry in recipe.data.corpora.items() if entry.path}
        self._opened |= open_all({path: path for path in paths.values() if path not in self._opened})
        return {name: self._opened[path] for name, path in paths.items()}

    def shares(self, recipe: Recipe) -> dict[str, Share]:
        """Empty if the size of some corpus is unknown."""
        entries, corpora = recipe.data.corpora.values(), self.corpora(recipe)
        if not (entries and all(entry.path or entry.tokens for entry in entries)):
            return {}
        feed = make_feed(recipe, corpora, matching_tokenizer(recipe, corpora) if corpora else None)
        return shares_of(recipe, corpora, feed.shape, Past())


def warn(trials: Sequence[Trial], epochs: Mapping[str, Mapping[str, float]]) -> None:
    """`epochs` is by run, and then by corpus."""
    for corpus in dict.fromkeys(name for run in epochs.values() for name in run):
        if repeating := [run[corpus] for run in epochs.values() if run.get(corpus, 0) > 1]:
            log.warning(
                "%d of %d runs repeat '%s', for up to %.2f epochs. Scaling laws assume fresh text.",
                *(len(repeating), len(trials), corpus, max(repeating)),
            )
    if apart := comparing.differing([comparing.conditions(trial.recipe) for trial in trials]):
        log.warning(
            "The runs differ in %s, which changes what the loss measures. Only runs that agree in that are "
            "ranked or fitted together.",
            ", ".join(apart),
        )
    if short := [trial.steps for trial in trials if trial.steps < _FEW_STEPS]:
        log.warning(
            "%d of %d runs have under %d steps, down to %d, and will look worse than their tokens allow. "
            "Lower train.batch_size.",
            *(len(short), len(trials), _FEW_STEPS, min(short)),
        )


def entries(sweep: Sweep, trials: Sequence[Trial], data: Data) -> list[Entry]:
    """Every run is judged on the mixture of the file's own recipe, whatever it trains on."""
    judged = sweep.base if sweep.base.data.corpora else trials[0].recipe
    for recipe in (judged, *(trial.recipe for trial in trials)):
        if not data.corpora(recipe) or data.corpora(recipe).keys() != recipe.data.corpora.keys():
            open_corpora(recipe.data)  # raises, with advice
    corpora = data.corpora(judged)
    shares = {n: x.weight for n, x in data.shares(judged).items() if x.weight and corpora[n].evaluated_tokens}
    if not shares:
        raise UserError(
            "No corpus holds out a document, so the runs would have no validation loss. Add text."
        )
    total = sum(shares.values())
    weights, found = {name: share / total for name, share in shares.items()}, []
    for trial in trials:
        digests = {name: corpus.digest for name, corpus in data.corpora(trial.recipe).items()}
        for name in weights:
            if digests.get(name) != corpora[name].digest:
                raise UserError(
                    f"Runs are compared on the held-out text of '{name}', which {trial.name} lacks. "
                    "List every corpus in the recipe, and let the grid set their weights, to 0 if need be."
                )
        found.append(Entry(**dict(trial), corpora=digests, weights=weights, config=sweep.config))
    return found
