import re
from typing import NamedTuple

import pytest

from onedpy.cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def counts(self):
        """The summary line's counts that are not zero."""
        pairs = re.findall(r"(\w+):(\d+)", self.out.splitlines()[-1])
        return {name: int(count) for name, count in pairs if count != "0"}


@pytest.fixture
def bench(capsys):
    def bench(line):
        return Run(main(["bench", *line.split()]), *capsys.readouterr())

    return bench
