"""Checkpoints of all named sequences, and `restore`."""

import json

import numpy as np
import pytest
from checkpointing import MANIFEST, checkpoint, everything, part_sizes
from processes import descendants, has_ended
from support import assert_exact, contents, eventually, filled, grow, refused, service, step_for, tokens_for, used_bytes

import treedecode


def kill(job):
    """Its ranks outlive the launcher for a moment, and hold the checkpoint's lock meanwhile."""
    processes = descendants(job.pid)
    job.kill()
    eventually(lambda: all(map(has_ended, processes)))


def test_a_clean_stop_keeps_named_sequences_and_their_sharing(start, state, device, rng):
    with start(2, device=device, cache_size="8MiB") as store:
        parent = filled(store, rng, 8000, layers=2, metadata={"a": 1})  # unnamed, so only its forks are kept
        for number in range(8):
            grow(fork := parent.fork(8000 - 30 * number, name=f"fork {number}"), rng, number)
        grow(fork.fork(name="of a fork"), rng, 70)
        parent.free()
        expected, used = everything(store), sum(used_bytes(store))
    assert sum(part_sizes(state).values()) < 1.2 * 8000 * 2 * 2 * 2 * 24 * 4
    for ranks, size in ((2, "8MiB"), (None, "16MiB"), (3, "8MiB")):
        with start(ranks, device=device, cache_size=size, restore=True) as store:
            assert everything(store) == expected
            assert ranks != 2 or sum(used_bytes(store)) <= used
    with start(restore=True) as store:
        for name in list(expected):  # writing to one leaves the others alone
            (seq := store.open(name)).truncate(7000)
            grow(seq, rng, 100)
            seq.free()
            del expected[name]
            assert everything(store) == expected
    with start(restore=True) as store:
        assert store.names() == []


def test_a_signal_writes_only_what_changed(tmp_path, start, state, rng):
    with service(tmp_path, 2, "--state-dir=state") as (job, endpoint), treedecode.connect(endpoint) as client:
        seq, _ = (filled(client, rng, 10_000, name=name) for name in "ab")
        checkpoint(job.pid, state)
        first = part_sizes(state)
        seq.truncate(9990)
        grow(seq, rng, 20)
        seq.fork(name="c")
        checkpoint(job.pid, state)
        new = [size for name, size in part_sizes(state).items() if name not in first]
        assert 0 < sum(new) < sum(first.values()) / 100
        expected = everything(client)
        grow(seq, rng, 1)
        kill(job)
    with start(3, restore=True) as store:
        assert everything(store) == expected
    assert part_sizes(state).keys() >= first.keys()


def test_periodic_checkpoints(tmp_path, start, state, rng):
    flags = "--state-dir=state", "--checkpoint-every=0.1"
    with service(tmp_path, 2, *flags) as (job, endpoint), treedecode.connect(endpoint) as client:
        expected = contents(filled(client, rng, 0, name="a"))
        eventually((state / "@checkpoint" / MANIFEST).exists)
        kill(job)
    with start(restore=True) as store:
        assert everything(store) == {"a": expected}


@pytest.mark.parametrize("seed", range(3))
def test_any_history_comes_back(start, state, seed):
    rng, expected = np.random.default_rng(seed), {}
    for generation in range(40):
        with start(restore=True) as store:
            assert everything(store) == expected
            for turn in range(4):
                names, new_name = store.names(), f"{generation}-{turn}"
                seq = store.open(rng.choice(names)) if names else filled(store, rng, 0, name=f"{new_name}!", layers=2)
                match rng.integers(6):
                    case 0:
                        seq.truncate(int(rng.integers(seq.length() + 1)))
                    case 1:
                        seq.fork(int(rng.integers(seq.length() + 1)), name=new_name)
                    case 2 if len(names) > 3:
                        seq.free()
                    case _:
                        grow(seq, rng, int(rng.choice([1, 30, 64, 500])))
            expected = everything(store)


def test_many_small_checkpoints_leave_few_files(start, state, rng):
    for generation in range(100):
        with start(restore=True) as store:
            grow(seq := store.open("a") if generation else filled(store, rng, 0, name="a"), rng, 64)
            expected = contents(seq)
    assert len(part_sizes(state)) < 30
    with start(restore=True) as store:
        assert contents(store.open("a")) == expected


@pytest.mark.parametrize("retain", [None, 63])
def test_a_checkpoint_between_two_layers_is_safe_to_go_on_from(start, rng, retain):
    with start(2) as store:
        seq = filled(store, rng, 126, layers=3, name="torn", retain=retain)
        whole = contents(seq)
        seq.append(*tokens_for(rng, seq, 1), 0)
    with start(1, restore=True) as store:
        seq = store.open("torn")
        with refused(naming=r"between two layers.*truncate\(126\)"):
            grow(seq, rng, 1)
        seq.truncate(126)
        assert contents(seq) == whole
        for layer in range(3):
            q, k, v = step_for(rng, seq, 2)
            out = seq.decode(q, k, v, layer, window=64)
            if not retain:
                assert_exact(seq, q, out, layer, window=64)


def test_forks_with_retain_restore_within_the_memory_that_they_used(start, rng):
    def window(seq):
        return seq.length(), hash(np.array(seq.read(0, seq.length() - 970)).tobytes())

    with start(cache_size="6MiB") as store:
        seq = filled(store, rng, 3000, head_dim=64, retain=1000, name="chat")
        for turn in range(60):
            seq.fork(seq.length() - (0 if turn % 2 else 30), name=f"turn {turn}")
            grow(seq, rng, 37)
        expected, used = {name: window(store.open(name)) for name in store.names()}, used_bytes(store)
    with start(cache_size="6MiB", restore=True) as store:
        assert used_bytes(store) <= used
        for name in expected:  # Writing to one fork leaves those alone that share its last page.
            seq = store.open(name)
            assert window(seq) == expected[name]
            grow(seq, rng, 64)
            seq.free()


@pytest.mark.parametrize("retain", [None, 4000], ids=["truncated", "dropped"])
def test_the_directory_stays_within_twice_the_cache(start, state, rng, retain):
    with start() as store:
        filled(store, rng, 4000, head_dim=64, retain=retain, name="a")
    for turn in range(1, 9):
        with start(restore=True) as store:
            seq = store.open("a")
            if retain:  # This drops all but the last pages of the file that the first checkpoint wrote.
                grow(seq, rng, 3800 if turn == 1 else 10)
            else:
                seq.truncate(64 * turn)
                grow(seq, rng, 4000 if turn < 8 else 0)
            expected, used = everything(store), sum(used_bytes(store))
        assert sum(part_sizes(state).values()) <= 2 * used
    with start(restore=True) as store:
        assert everything(store) == expected


def test_clients_are_served_while_many_sequences_are_frozen(start, state, rng):
    """Each step extends two sequences at once. Their lengths differ in a checkpoint only if a step ran after the
    first was frozen and before the last was."""
    with start(1) as client:
        first = filled(client, rng, 0, name="first")
        for number in range(8):
            client.create(kv_heads=1, head_dim=8, dtype="float32", layers=512, name=f"idle {number}")
        last = filled(client, rng, 0, name="last")
        step, pid = [[array] * 2 for array in step_for(rng, first, 2)], client.stats()["ranks"][0]["pid"]

        def a_step_fell_between():
            checkpoint(pid, state, meanwhile=lambda: [client.decode([first, last], *step) for _ in range(50)])
            entries = json.loads((state / "@checkpoint" / MANIFEST).read_text())["sequences"]
            lengths = {entry["name"]: entry["layers"][0]["length"] for entry in entries}
            return lengths["first"] < lengths["last"]

        eventually(a_step_fell_between)


@pytest.mark.parametrize("flag", [{"restore": True}, {"checkpoint_every": 5}])
def test_flags_that_need_a_state_directory(flag):
    with refused(naming="state_dir"):
        treedecode.spawn(**flag)
