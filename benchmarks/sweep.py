"""Times families of matmul forms, and prints the worst.

Each form differs from the first of its family in one respect.
"""

import re
from operator import attrgetter
from typing import NamedTuple

WORST = 10


class Timing(NamedTuple):
    name: str
    m: int
    us: float
    over_floor: float
    over_first: float

    def __str__(self):
        return f"{self.us:.{int(self.us < 100)}f}, {self.over_floor:.2f}, {self.over_first:.2f}"


def each(field, *values):
    return [{field: value} for value in values]


def forms(families, rows, match):
    """Each matching form's name, and for each M the form and its family's first."""
    for family, (first, changes) in families.items():
        firsts = [first.but(m=m) for m in rows]
        for change in ({}, *changes):
            name = ", ".join((family, *(f"{key}={value}" for key, value in change.items())))
            if re.search(match, name):
                yield name, [(form.but(**change), form) for form in firsts]


def sweep(families, rows, match, measure):
    """`measure(form, first)` gives the µs of the form, of its floor and of the first form."""
    print("| Form, as µs, over its floor and over its family's first |", end="")
    print(*(f" M = {m} |" for m in rows), "\n", "|---" * (1 + len(rows)), "|", sep="")
    timings = []
    for name, pairs in forms(families, rows, match):
        for form, first in pairs:
            us, floor, first_us = measure(form, first)
            timings.append(Timing(name, form.m, us, us / floor, us / first_us))
        print(f"| {name} |", *(f"{timing} |" for timing in timings[-len(rows) :]), flush=True)
    for field, title in (("over_floor", "floors"), ("over_first", "families' first forms")):
        print(f"\nThe worst of {len(timings)}, over their {title}:\n")
        for timing in sorted(timings, key=attrgetter(field), reverse=True)[:WORST]:
            print(f"- {getattr(timing, field):.2f}: {timing.name}, M = {timing.m}")
