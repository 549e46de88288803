"""`create(tune=True)` chooses the fastest candidate that is right, and remembers it."""

import time

import numpy as np
import pytest

import onedpy as od
from tests.support import W8A8, Matmul, Param, Reorder, Trial, named

SHAPE = "130x256:256x144"
HANDICAP_SECONDS = 0.03


def names_from(pd):
    return [pd.impl, *names_from(pd.next_impl())] if pd else []


@named(
    w8a8=W8A8,
    runtime=W8A8.but(runtime="M"),
    bf16=Matmul("bf16:bf16:bf16", "ab:ba:ab", bias=Param(1, "bf16")),
    reorder=Reorder("s8:s8", "ab:col32_2r_4r4"),
)
def test_tuning_changes_neither_descriptors_nor_results(engine, case):
    trial = Trial(engine, case, SHAPE if isinstance(case, Matmul) else "130x256")
    pd = trial.pd()
    names = (*trial.tensors, "scratchpad")
    before = [trial.desc(pd, name) for name in names]
    primitive = pd.create(tune=True)
    assert [trial.desc(pd, name) for name in names] == before
    assert primitive.impl in names_from(pd)
    assert pd.create().impl == pd.impl
    trial.run(pd, primitive)


def test_tuning_a_runtime_dim_that_fixed_strides_keep_small(engine):
    src, weights = od.MemoryDesc((8, 16), "bf16"), od.MemoryDesc((16, od.RUNTIME), "bf16", "ba")
    dst = od.MemoryDesc((8, od.RUNTIME), "f32", strides=(32, 1))
    pd = od.matmul_pd(engine, src, weights, dst)
    assert pd.create(tune=True).impl == pd.impl


class Race:
    """A problem that several of the CPU's implementations take, each rigged by its name."""

    def __init__(self, cpu, monkeypatch, **options):
        options = {"scratchpad": "library"} | options
        self.trial = Trial(cpu, Matmul("f32:f32:f32", options=options), "16x32:32x24")
        self.pd = self.trial.pd()
        *self.names, _ = names_from(self.pd)  # the generic implementation never competes
        if len(self.names) < 2:
            pytest.skip("this processor has one implementation to tune")
        self.fast, self.faults, self.ran = set(), {}, set()
        execute = od.Primitive.execute

        def rigged(primitive, stream, args):
            self.ran.add(primitive.impl)
            if primitive.impl not in self.fast:
                time.sleep(HANDICAP_SECONDS)
            self.faults.get(primitive.impl, execute)(primitive, stream, args)

        self.execute = execute
        monkeypatch.setattr(od.Primitive, "execute", rigged)

    def winner(self, pd=None):
        self.ran.clear()
        return (pd or self.pd).create(tune=True).impl


@pytest.fixture
def new_race(cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ONEDPY_CACHE_DIR", str(tmp_path))
    return lambda **options: Race(cpu, monkeypatch, **options)


@pytest.mark.parametrize("place", [0, 1, -1])
def test_the_fastest_candidate_wins(new_race, place):
    race = new_race()
    race.fast = {race.names[place]}
    assert race.winner() == race.names[place]
    assert race.ran == set(race.names)


@pytest.mark.parametrize("fault", ["unwritten", "scaled", "last row", "nan", "one nan", "error"])
def test_a_fast_candidate_that_is_wrong_loses(new_race, fault):
    def faulty(primitive, stream, args):
        if fault == "error":
            raise od.BackendError("the launch failed")
        if fault != "unwritten":
            race.execute(primitive, stream, args)
            rows = {"scaled": 1.02, "last row": np.arange(16)[:, None] < 15, "nan": np.nan}
            smallest = np.abs(args["dst"].numpy()) == np.abs(args["dst"].numpy()).min()
            rows["one nan"] = np.where(smallest, np.nan, 1)
            args["dst"].write(args["dst"].numpy() * rows[fault])

    race = new_race()
    cheat = race.names[-1]
    race.fast, race.faults = {cheat}, {cheat: faulty}
    assert race.winner() != cheat
    assert cheat in race.ran


def test_the_winner_is_remembered_on_disk_for_its_own_problem(new_race, monkeypatch, tmp_path):
    race = new_race()
    first, last = race.names[0], race.names[-1]
    race.fast = {last}
    assert race.winner() == last
    race.fast = {first}
    assert (race.winner(), race.ran) == (last, set())
    assert race.winner(race.trial.case.pd(race.pd.engine, "17x32:32x24")) == first
    monkeypatch.setenv("ONEDPY_CACHE_DIR", str(tmp_path / "empty"))
    assert race.winner() == first


def test_impl_limits_the_candidates(new_race):
    race = new_race()
    race.fast = {race.names[-1]}
    assert race.winner(race.trial.pd(race.names[0])) == race.names[0]


def test_a_batch_invariant_choice_stands(new_race):
    race = new_race(batch_invariant=True)
    race.fast = {race.names[-1]}
    assert race.winner() == race.names[0]


def test_no_winner_outgrows_the_users_scratchpad(new_race):
    race = new_race(scratchpad="user")
    hungry = race.trial.pd(race.names[-1])
    assert hungry.desc("scratchpad").size > race.pd.desc("scratchpad").size
    race.fast = {hungry.impl}
    race.trial.run(race.pd, race.pd.create(tune=True))


def test_tuning_within_a_capture_is_refused_by_name(new_race, cpu):
    race = new_race()
    with pytest.raises(od.InvalidArgument, match="tune=True"), od.Stream(cpu).capture():
        race.winner()
    assert not race.ran
