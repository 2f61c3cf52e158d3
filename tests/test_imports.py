"""Imports point one way."""

import ast

from support import ROOT

# Each imports only from those after it.
ORDER = """__main__ serve cli bench planning diagnosis transformers __init__ service engine snapshot combine cache layer
patterns api settings kernels reference tracing signals sizes checks errors version""".split()  # noqa: SIM905


def test_no_package_imports_from_one_above_it():
    package, upwards = ROOT / "treedecode", []
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                targets = [node.module.partition(".")[0]] if node.module else [alias.name for alias in node.names]
                upwards += [(path, target) for target in targets if ORDER.index(target) < ORDER.index(parts[0])]
    assert not upwards
