"""No checkpoint is lost when users move directories, jobs die, or jobs share a state directory."""

import os
import shutil
import signal
import sys

import pytest
from checkpointing import MANIFEST, checkpoint, everything, part_sizes
from support import eventually, filled, grow, refused, started

import treedecode

DIES_WHILE_WRITING = """
import os, signal, sys, numpy as np, treedecode

with treedecode.Engine(device="cpu", cache_size="8MiB", state_dir=sys.argv[1]) as store:
    store.create(kv_heads=1, head_dim=8, dtype="float32", name="new").append(*np.ones((2, 100, 1, 8)))
    os.fsync = lambda file: isinstance(file, int) or os.kill(os.getpid(), signal.SIGKILL)  # It spares directories.
"""


@pytest.fixture
def restored(start, tmp_path_factory):
    """Returns what a checkpoint's directory holds, by restoring a copy of it."""

    def restored(directory):
        shutil.copytree(directory, (elsewhere := tmp_path_factory.mktemp("copy")) / "@checkpoint")
        with start(state_dir=elsewhere, restore=True) as store:
            return everything(store)

    return restored


@pytest.fixture
def old(start, rng):
    """Leaves a checkpoint in the state directory, and returns what it holds."""
    with start() as store:
        filled(store, rng, 200, name="old")
        return everything(store)


@pytest.mark.parametrize("fate", ["moved", "deleted", "replaced by a copy"])
def test_a_job_goes_on_when_its_checkpoint_is_taken_away(start, state, tmp_path, rng, restored, old, fate):
    main, backup = state / "@checkpoint", tmp_path / "backup"
    with start(restore=True) as store:
        shutil.rmtree(state) if fate == "deleted" else main.rename(backup)
        if fate == "replaced by a copy":
            shutil.copytree(backup, main)
        grow(store.open("old"), rng, 100)
        expected = everything(store)
    assert restored(main) == expected
    assert fate == "deleted" or restored(backup) == old
    assert [restored(aside) for aside in state.glob("@checkpoint-*")] == [old] * (fate == "replaced by a copy")


def test_a_checkpoint_that_was_not_restored_is_set_aside(start, state, rng, restored, old, caplog):
    with start(2) as store:
        filled(store, rng, 200, name="new")
        new = everything(store)
    (aside,) = state.glob("@checkpoint-*")
    assert (restored(aside), restored(state / "@checkpoint")) == (old, new)
    with start() as store:
        filled(store, rng, 1, name="newest")
    (later,) = set(state.glob("@checkpoint-*")) - {aside}
    assert f"is now {later}" in caplog.text
    shutil.rmtree(state / "@checkpoint")
    later = later.rename(state / "@checkpoint-0")
    start(restore=True).close()
    assert f"to restore {later.name}, rename it" in caplog.text


def test_a_job_that_dies_in_its_first_checkpoint_leaves_the_old_one(start, state, old):
    with started([sys.executable, "-c", DIES_WHILE_WRITING, state]) as job:
        assert job.wait(120) == -signal.SIGKILL, job.stdout.read()
    (unfinished,) = state.glob("@checkpoint-*")
    assert any(unfinished.glob("*.safetensors"))
    assert not (unfinished / MANIFEST).exists()
    with start(restore=True) as store:
        assert everything(store) == old


def test_a_restore_removes_the_parts_of_an_interrupted_checkpoint(start, state, old):
    published = part_sizes(state)
    (state / "@checkpoint" / f"{'0' * 16}-0-0.safetensors").write_bytes(b"half a part")
    with start(restore=True) as store:
        assert (part_sizes(state), everything(store)) == (published, old)


def test_two_jobs_without_restore_both_keep_their_data(start, state, rng, restored, caplog):
    with start(1) as first:
        with start() as second:
            filled(first, rng, 200, name="first")
            filled(second, rng, 200, name="second")
            checkpoint(first.stats()["ranks"][0]["pid"], state)
            of_second = everything(second)
        grow(first.open("first"), rng, 100)
        of_first = everything(first)
    (aside,) = state.glob("@checkpoint-*")
    assert f"checkpoint is {aside}" in caplog.text
    assert (restored(state / "@checkpoint"), restored(aside)) == (of_first, of_second)


def test_a_job_takes_over_an_empty_main_directory_and_sets_nothing_aside(start, state, rng, restored):
    with start(2) as store:
        with start(restore=True):  # This job holds the lock, and never writes.
            filled(store, rng, 200, name="a")
            os.kill(store.stats()["ranks"][0]["pid"], signal.SIGUSR1)
            eventually(lambda: any(state.glob(f"@checkpoint-*/{MANIFEST}")))
        grow(store.open("a"), rng, 100)
        expected = everything(store)
    assert os.listdir(state) == ["@checkpoint"]
    assert restored(state / "@checkpoint") == expected


def test_a_symbolic_link_in_place_of_the_checkpoint_loses_nothing(start, state, tmp_path, rng, restored, old, caplog):
    (state / "@checkpoint").symlink_to((state / "@checkpoint").rename(tmp_path / "target"))
    with start() as store:
        filled(store, rng, 200, name="new")
        new = everything(store)
    (aside,) = state.glob("@checkpoint-*")
    assert "is a symbolic link" in caplog.text
    assert (restored(aside), restored(tmp_path / "target")) == (new, old)


def test_two_jobs_cannot_restore_one_checkpoint(start):
    with start(restore=True), refused(treedecode.Unavailable, naming="another job"):
        start(1, restore=True)
