"""Every combination of a run's flags, each made only when it is asked for."""

import bisect
import itertools
import math
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onedpy.cli.bench.flags import Case, flags_of
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.words import Word

# --match is applied to this many cases in advance, and to any more only as they are chosen.
_MOST_MATCHED_AHEAD = 50_000
# If --match keeps too few of this many random cases, a sample searches all of them.
_MOST_DRAWS = 1 << 17


class Combinations:
    """The cases that a shape stands for under some flags, of which the last varies fastest."""

    def __init__(self, driver: type[Problem], values: Mapping[str, Sequence[str]]) -> None:
        self.driver, self._values = driver, dict(values)
        # A flag such as --bia_mask varies fastest of all, and only in the cases that it applies to.
        flags = flags_of(driver).items()
        self._dependent = {n: f.only_with for n, f in flags if f.only_with and n in values}
        # For each other flag: where the cases of each of its alternatives start, and their total.
        self._starts: dict[str, list[int]] = {}
        for name, alternatives in values.items():
            if name not in self._dependent:
                dependents = (n for n, needed in self._dependent.items() if needed == name)
                share = math.prod(len(values[dependent]) for dependent in dependents)
                shares = (share if value else 1 for value in alternatives)
                self._starts[name] = list(itertools.accumulate(shares, initial=0))
        self.is_filtered = any(values.get("match", ()))
        self.size = math.prod(starts[-1] for starts in self._starts.values())

    def case(self, index: int, shape: Word, place: int) -> Case:
        """The combination at `place`, as the run's case number `index`."""
        flags, size = {}, self.size
        for name, starts in self._starts.items():
            unit = size // starts[-1]
            choice = bisect.bisect(starts, place // unit) - 1
            place -= unit * starts[choice]
            size = unit * (starts[choice + 1] - starts[choice])
            flags[name] = self._values[name][choice]
        for name, needed in self._dependent.items():
            if flags.get(needed):
                place, choice = divmod(place, len(self._values[name]))
                flags[name] = self._values[name][choice]
        flags = {name: value for name, value in flags.items() if value}
        return Case(index, shape.origin, self.driver, flags, shape.text)


class Cases:
    """The cases of a run, by index."""

    def __init__(self) -> None:
        self.is_exact = True
        """Whether every index has a case. Otherwise --match has yet to leave some out."""
        self._shapes: list[tuple[Word, Combinations, Sequence[int]]] = []
        self._starts = [0]
        self._matched_ahead = 0

    def add(self, shape: Word, combinations: Combinations) -> None:
        if self.total + combinations.size > sys.maxsize:
            raise ValueError(f"the flags have more than {sys.maxsize} combinations")
        places: Sequence[int] = range(combinations.size)
        if combinations.is_filtered and self._matched_ahead + len(places) > _MOST_MATCHED_AHEAD:
            self.is_exact = False
        elif combinations.is_filtered:
            self._matched_ahead += len(places)
            places = [place for place in places if _matches(combinations.case(0, shape, place))]
        if places:
            self._shapes.append((shape, combinations, places))
            self._starts.append(self.total + len(places))

    @property
    def total(self) -> int:
        """The number of indices."""
        return self._starts[-1]

    def __iter__(self) -> Iterator[Case]:
        return self.matching(range(self.total))

    def matching(self, indices: Iterable[int]) -> Iterator[Case]:
        """The cases at these indices that --match keeps."""
        return filter(_matches, map(self._at, indices))

    def sample(self, indices: range, count: int, seed: int) -> list[Case]:
        """`count` of the matching cases, each as likely as any other, in order."""
        rng, draws = random.Random(seed), count
        while draws < len(indices) and draws <= max(count, _MOST_DRAWS):
            found = list(itertools.islice(self.matching(rng.sample(indices, draws)), count))
            if len(found) == count:
                return sorted(found, key=lambda case: case.index)
            draws *= 4
        kept = [case.index for case in self.matching(indices)]
        return [self._at(index) for index in sorted(rng.sample(kept, min(count, len(kept))))]

    def by_driver(self, indices: range) -> Iterator[range]:
        """The indices, cut wherever the driver changes."""
        drivers = [combinations.driver for _, combinations, _ in self._shapes]
        changes = (n for n in range(1, len(drivers)) if drivers[n] is not drivers[n - 1])
        cuts = [0, *(self._starts[n] for n in changes), self.total]
        for start, stop in itertools.pairwise(cuts):
            yield range(max(start, indices.start), min(stop, indices.stop))

    def representatives(self, start: int) -> Iterator[Case]:
        """One case of each shape from index `start` on. It has all of that shape's common flags."""
        return (self._at(end - 1) for end in self._starts[1:] if end > start)

    def _at(self, index: int) -> Case:
        position = bisect.bisect(self._starts, index) - 1
        shape, combinations, places = self._shapes[position]
        return combinations.case(index, shape, places[index - self._starts[position]])


def _matches(case: Case) -> bool:
    return "match" not in case.flags or bool(case["match"].search(str(case)))
