import collections

from hypothesis import given
from hypothesis import strategies as st

from llm.readers.parts import Partition
from testing.synthetic import Strings


@st.composite
def inputs(draw):
    """A file that cannot seek may be far larger or smaller than its estimate."""
    made = []
    for number in range(draw(st.integers(1, 6))):
        lengths = draw(st.lists(st.integers(0, 60), max_size=20))
        texts, seeks = (
            [f"{number}.{n}".ljust(length) for n, length in enumerate(lengths)],
            draw(st.booleans()),
        )
        made.append(
            Strings(texts, size=len("".join(texts)) if seeks else draw(st.integers(0, 500)), seeks=seeks)
        )
    return made


def read(parts):
    return [((p.group, p.byte_range), [record.load().text for record in p], p.following) for p in parts]


@given(files=inputs(), part_bytes=st.integers(1, 200), workers=st.integers(1, 9), data=st.data())
def test_any_number_of_workers_read_the_same_parts_once(files, part_bytes, workers, data):
    plan = Partition(files, part_bytes)
    alone = read(plan.parts())
    assert [text for _, texts, _ in alone for text in texts] == [t for file in files for t in file.texts]
    places = [place for place, *_ in alone]
    for ((group, _), _, following), after in zip(alone, [*places[1:], (len(plan.groups), 0)], strict=True):
        assert after == ((group + 1, 0) if following is None else (group, following))

    done = data.draw(st.sets(st.sampled_from(places)))
    shared = [part for worker in range(workers) for part in read(plan.parts(worker, workers, done))]
    assert sorted(shared) == [part for part in alone if part[0] not in done]


@given(files=st.sampled_from([1, 2, 3, 7, 24]), workers=st.sampled_from([1, 2, 3, 8]), seeks=st.booleans())
def test_shares_are_even_and_few_workers_open_each_file(files, workers, seeks):
    opened = collections.defaultdict(set)

    class Watched(Strings):
        def records(self, start=0):
            opened[self.stamp].add(worker)
            return super().records(start)

    each = 336 // files
    plan = Partition([Watched(["x" * 10] * each, size=10 * each, seeks=seeks) for _ in range(files)], 10)
    for worker in range(workers):
        assert 0.8 <= len(read(plan.parts(worker, workers))) * workers / 336 <= 1.2
    assert sum(map(len, opened.values())) < files + workers


def test_a_part_names_the_input_of_each_record():
    files = [Strings(texts, size=2, seeks=False) for texts in (["a", "b"], [], ["c"])]
    (part,) = Partition(files, 100).parts()
    assert [part.input.texts for _ in part] == [["a", "b"], ["a", "b"], ["c"]]
