"""`lint-imports` checks the layers, but has no place among them for the package's own `__init__`."""

import sys

from support import run

ABOVE_THE_PUBLIC_API = ("serve", "cli", "bench", "planning", "diagnosis", "transformers")


def test_importing_the_package_loads_no_layer_above_it():
    loaded = run([sys.executable, "-c", "import sys, treedecode; print(*sys.modules)"]).split()
    assert "treedecode.engine" in loaded
    assert not [name for name in ABOVE_THE_PUBLIC_API if f"treedecode.{name}" in loaded]
