"""Helpers that take checkpoints and look at them."""

import os
import signal

from support import contents, eventually

MANIFEST = "treedecode-manifest.json"


def everything(store):
    return {name: contents(store.open(name)) for name in store.names()}


def part_sizes(state):
    return {path.name: path.stat().st_size for path in state.glob("@checkpoint/*.safetensors")}


def checkpoint(pid, state, meanwhile=lambda: None):
    """Signals a service, and waits until `@checkpoint` has a new manifest."""
    manifest = state / "@checkpoint" / MANIFEST
    before = manifest.exists() and manifest.stat().st_mtime_ns
    os.kill(pid, signal.SIGUSR1)
    meanwhile()
    eventually(lambda: manifest.exists() and manifest.stat().st_mtime_ns != before)
