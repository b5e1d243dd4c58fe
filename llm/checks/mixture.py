"""The rows that the run draws, counted against the recipe's weights."""

import collections
import itertools
import math

from llm.checks.outcome import Outcome, judged, skipped
from llm.checks.setup import SetUp
from llm.data.mixture import weights
from llm.data.stream import sizes

_ROWS = 20_000  # counted after each change of weights
_STAGES = 64  # of more, so many are counted, evenly spaced
_NAMED = 4


def mixture(setup: SetUp) -> Outcome:
    data, stream, timeline = setup.recipe.data, setup.inputs.stream, setup.inputs.course.timeline
    if len(data.corpora) == 1:
        return skipped("there is only one corpus")
    total = timeline.rows(timeline.steps).stop
    drawn = stream.mixing.drawn(total)
    for name in stream.mixing.shares(total):
        if name not in drawn:
            detail = f"'{name}' has a weight, and gives none of the run's {total:,} rows"
            return Outcome("failed", detail, f"Raise data.corpora.{name}.weight, or set it to 0.")
    turn_at = {-(-turn // data.seq_len): turn for turn in data.turns}
    edges = [*(row for row in turn_at if row < total), total]
    stages = list(itertools.pairwise(edges))
    gaps, counted = [], collections.Counter[str]()
    for start, end in stages[:: math.ceil(len(stages) / _STAGES)]:
        rows, wanted = range(start, end)[:_ROWS], weights(data, sizes(stream.corpora), turn_at[start])
        counts = collections.Counter(stream.place(row).corpus for row in rows)
        counted += counts
        whole = sum(wanted.values())
        gaps += [(abs(counts[name] - len(rows) * weight / whole), name) for name, weight in wanted.items()]
    shares = [f"{name} {count / counted.total():.1%}" for name, count in counted.most_common(_NAMED)]
    gap, name = max(gaps)
    return judged(
        f"{counted.total():,} rows give {', '.join(shares)}{', ...' * (len(counted) > _NAMED)}; "
        f"largest distance from a weight's share ({name})",
        gap,
        math.ceil(math.log2(len(data.corpora))),  # what `Mixture` promises of any stretch of rows
        "Do not train on this mixture. Compare `llm data show` with `llm data mixture`, and report it.",
        " row(s)",
    )
