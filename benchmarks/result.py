"""One comparison of onedpy with a peer."""

from typing import NamedTuple


class Result(NamedTuple):
    name: str
    peer: str
    ours_us: float
    peer_us: float | None  # It is None if no peer ran.
    shape: str = ""
    impl: str = ""
    details: dict | None = None  # These are the times that it was picked from, or why one failed.
    winner: str = ""

    @property
    def ratio(self):
        return self.ours_us / self.peer_us

    @property
    def cell(self):
        if self.peer_us is None:
            return f"no peer ran, {self.ours_us:.1f}"
        mark = "†" if "cublaslt" in self.impl else ""
        ours, peer = (f"{us:.{int(us < 100)}f}" for us in (self.ours_us, self.peer_us))
        ratio = f"{self.ratio:.{2 if self.ratio >= 0.1 else 3}f}"
        return f"**{ratio}**{mark} {ours}/{peer} {self.winner}".rstrip()


def label(shape):
    return "×".join(map(str, shape))


def print_table(results):
    """Print a row as soon as it has been measured."""
    print("| Work | Peer | onedpy's time over the peer's, then both in µs |\n|---|---|---|")
    for result in results:
        print(f"| {result.name} | {result.peer} | {result.cell} |", flush=True)
