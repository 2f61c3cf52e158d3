"""Snapshots that are damaged, and saves that fail."""

import json
import os
import resource
import signal

import pytest
from checkpointing import MANIFEST, everything, part_sizes
from processes import rank_pids
from support import command_line, contents, filled, grow, refused, service, used_bytes

import treedecode


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


PART_DAMAGE = {
    "missing": lambda path: path.unlink(),
    "bytes and should have": lambda path: os.truncate(path, path.stat().st_size - 1),
    "header does not match": lambda path: flip(path, 20),
    "checksum of page": lambda path: flip(path, -1),
}


def test_a_damaged_part_is_refused_by_name(start, state, rng):
    with start(3) as store:
        seq = filled(store, rng, 700, layers=2)
        before = used_bytes(store)
        for cause, damage in PART_DAMAGE.items():
            for index in range(6):
                seq.save("s")
                damage(part := sorted((state / "s").glob("*.safetensors"))[index])
                with refused(treedecode.SnapshotError, naming=f"{part.name} is .*{cause}"):
                    store.load("s", name="unborn")
        assert (used_bytes(store), store.names()) == (before, [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"format": 1', '"format": 4'), "has format 4.*upgrade"),
        (lambda text: text.replace('"length": 100', '"length": 101'), "checksum does not match"),
        (lambda text: text[:-9], "damaged"),
        (lambda text: "", "damaged"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(start, state, rng, change, cause):
    with start() as store:
        filled(store, rng, 100).save("s")
        manifest = state / "s" / MANIFEST
        manifest.write_text(change(manifest.read_text()))
        with refused(treedecode.SnapshotError, naming=f"{MANIFEST} .*{cause}"):
            store.load("s")


def test_a_manifest_that_an_editor_has_saved_still_loads(start, state, rng):
    with start() as store:
        (seq := filled(store, rng, 100, metadata={"é": 1})).save("s")
        manifest = state / "s" / MANIFEST
        text = json.dumps(json.loads(manifest.read_text()), indent=2, ensure_ascii=False)
        manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert contents(store.load("s")) == contents(seq)


def test_a_disk_that_fills_on_one_rank_leaves_the_previous_snapshot(tmp_path, state, rng):
    with service(tmp_path, 3, "--state-dir=state") as (job, endpoint), treedecode.connect(endpoint) as client:
        seq = filled(client, rng, 100, name="growing")
        seq.save("s")
        saved, files = contents(seq), set((state / "s").iterdir())
        grow(seq, rng, 5000)
        short_of_room = rank_pids(job.pid)[1], resource.RLIMIT_FSIZE
        resource.prlimit(*short_of_room, (100_000, resource.RLIM_INFINITY))
        with refused(treedecode.SnapshotError, naming="safetensors .File too large"):
            seq.save("s")
        assert set((state / "s").iterdir()) == files
        assert contents(client.load("s")) == saved
        assert "The service still runs" in command_line("stop", cwd=tmp_path, succeeds=False)
        resource.prlimit(*short_of_room, (resource.RLIM_INFINITY,) * 2)
        job.send_signal(signal.SIGUSR1)
        seq.save("s")
        assert contents(client.load("s")) == contents(seq)


@pytest.mark.parametrize("damage", PART_DAMAGE.values(), ids=PART_DAMAGE)
def test_a_checkpoint_writes_a_damaged_part_again(start, state, rng, damage):
    with start() as store:
        filled(store, rng, 1000, layers=2, name="a")
    damaged, intact = part_sizes(state)
    with start(restore=True) as store:
        damage(state / "@checkpoint" / damaged)
        grow(store.open("a"), rng, 1)
        expected = everything(store)
    assert part_sizes(state).keys() & {damaged, intact} == {intact}
    with start(restore=True) as store:
        assert everything(store) == expected


def test_parts_are_read_in_blocking_mode(start, rng, monkeypatch):
    """Lustre fails a non-blocking read of a regular file if it would have to wait."""
    blocking = []

    def watched(read):
        return lambda descriptor, *rest: blocking.append(os.get_blocking(descriptor)) or read(descriptor, *rest)

    with start() as store:
        filled(store, rng, 100).save("s")
        for name in ("pread", "preadv"):
            monkeypatch.setattr(os, name, watched(getattr(os, name)))
        store.load("s")
    assert set(blocking) == {True}


def test_a_damaged_checkpoint_stops_the_start_and_is_kept(start, state, rng):
    with start() as store:
        filled(store, rng, 100, name="a")
    (part,) = state.glob("*/*.safetensors")
    flip(part, -1)
    with refused(treedecode.Unavailable, naming=f"{part.name} is damaged"):
        start(2, restore=True)
    flip(part, -1)
    with start(restore=True) as store:
        assert store.open("a").length() == 100
