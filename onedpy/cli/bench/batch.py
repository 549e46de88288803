"""benchdnn's state machine: words from the command line and batch files become cases."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onedpy.cli.bench.flags import COMMON, DRIVERS, OLD_SPELLINGS, SATISFIED, SHAPES, Case
from onedpy.cli.bench.grammar import Unsupported

COMMAND_LINE = "command line"


class BadInput(Exception):
    """A word that cannot be read, with where it stands."""


class Word(NamedTuple):
    text: str
    origin: str


def read_cases(arguments: Iterable[str]) -> list[Case]:
    """Every case that the arguments describe. Nothing runs unless all of them can be read."""
    words = [Word(text, COMMAND_LINE) for text in arguments]
    reader = _Reader()
    # The driver and the common flags hold from the start, wherever they stand.
    drivers = [word for word in words if word.text.removeprefix("--") in DRIVERS]
    common = {_name(word): word for word in reversed(words) if _name(word) in COMMON}
    reader.read([*drivers[:1], *common.values(), *words], ())
    if reader.idle:
        raise BadInput(f"{reader.idle[0].text} applies to no problem: put it before one")
    if not reader.shapes:
        raise BadInput("no problem given: name one, such as 10x30:30x20, or a file with --batch=")
    return reader.cases


def _name(word: Word) -> str:
    name = word.text[2:].partition("=")[0] if word.text.startswith("--") else ""
    return OLD_SPELLINGS.get(name, name)


def _words(path: Path) -> list[Word]:
    words: list[Word] = []
    continued = False
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.split("\n"), 1):
        for piece in re.sub(r"(^|\s)#.*", "", line).split():
            stem = piece.removesuffix("\\")
            if stem and continued and not stem.startswith("--"):
                words[-1] = words[-1]._replace(text=words[-1].text + stem)
            elif stem:
                words.append(Word(stem, f"{path}:{number}"))
            # A backslash on its own continues a list, but does not glue a problem to a flag.
            in_list = bool(words) and words[-1].text.endswith((",", "+", ":"))
            continued = stem != piece and (bool(stem) or in_list)
    return words


class _Reader:
    def __init__(self) -> None:
        self.cases: list[Case] = []
        self.shapes = 0
        self.idle: list[Word] = []  # flags of the command line that no problem has followed
        self._driver = ""
        self._values: dict[str, list[str]] = {}

    def read(self, words: Iterable[Word], files: tuple[Path, ...]) -> None:
        for word in words:
            try:
                self._take(word, files)
            except (ValueError, OSError) as error:
                raise BadInput(f"{word.origin}: {word.text!r}: {error}") from None

    def _take(self, word: Word, files: tuple[Path, ...]) -> None:
        name, value = _name(word), word.text.partition("=")[2]
        if name in DRIVERS:
            if self._driver not in ("", name):
                self._reset()
            self._driver = name
        elif name == "reset":
            self._reset(by_file=bool(files))
        elif name == "batch":
            self._include(Path(value), files)
        elif not self._driver and name not in COMMON:
            raise ValueError("--matmul or --reorder must come first")
        elif name:
            self._set(name, value if "=" in word.text else None)
            if word.origin == COMMAND_LINE and name not in COMMON:
                self.idle.append(word)
        else:
            self._add(word)

    def _reset(self, *, by_file: bool = False) -> None:
        """Most lists begin with --reset, which must not swallow a flag typed before them."""
        kept = set(COMMON)
        for word in self.idle if by_file else ():
            if _name(word) in DRIVERS[self._driver]:
                print(f"onedpy bench: the list's --reset drops {word.text}", file=sys.stderr)
            else:
                kept.add(_name(word))
        self.idle = [word for word in self.idle if _name(word) in kept]
        self._values = {name: values for name, values in self._values.items() if name in kept}

    def _include(self, path: Path, files: tuple[Path, ...]) -> None:
        beside = (file.parent / path for file in reversed(files))
        path = next((found for found in beside if found.exists()), path)
        if any(path.samefile(file) for file in files):
            raise ValueError("the file includes itself")
        self.read(_words(path), (*files, path))

    def _set(self, name: str, text: str | None) -> None:
        flag = DRIVERS.get(self._driver, COMMON).get(name)
        if flag is None:
            harmless = ("", *SATISFIED.get(name, ()))
            values = ["true"] if text is None else text.split(",")
            self._values[name] = ["" if value in harmless else value for value in values]
            return
        if text is None:
            raise ValueError(f"expected --{name}=VALUE")
        values = text.split(",") if flag.is_list else [text]
        for value in values:
            with contextlib.suppress(Unsupported):  # reported by each case that it touches
                flag.parse(value or flag.default)
        self._values[name] = ["" if value == flag.default else value for value in values]

    def _add(self, shape: Word) -> None:
        SHAPES[self._driver](shape.text)
        self.shapes += 1
        self.idle = []
        masks = self._values.get("bia_mask", [""])
        rest = {name: values for name, values in self._values.items() if name != "bia_mask"}
        for choice in itertools.product(*rest.values()):
            flags = {name: value for name, value in zip(rest, choice, strict=True) if value}
            for mask in masks if "bia-dt" in flags or self._driver != "matmul" else [""]:
                chosen = {**flags, "bia_mask": mask} if mask else flags
                case = Case(len(self.cases), shape.origin, self._driver, chosen, shape.text)
                if case["match"].search(str(case)):
                    self.cases.append(case)
