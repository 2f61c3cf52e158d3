"""Writes the report of `bench cluster` from the files that its steps have left."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ..harness import OURS, Row
from .tables import PREDICTED, kind_and_tokens, load

REPORT, DOCTOR, PROFILE, NODES, SERVE = "report.md", "doctor.txt", "profile.toml", "nodes.tsv", "serve.tsv"


def write(directory: Path, command: str, failures: list[str]) -> None:
    sections = {
        NODES: ("The token and the prefill", _nodes),
        SERVE: ("The server under load", _server),
        DOCTOR: ("The machine and its exactness", _doctor),
    }
    blocks = ["# treedecode on this cluster", f"The model has random weights. The command was `{command}`."]
    blocks += [f"**{failure}**" for failure in failures]
    for name, (title, describe) in sections.items():
        blocks += [
            f"## {title}",
            *(describe(directory / name) if (directory / name).exists() else ["It was not measured."]),
        ]
    (directory / REPORT).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _nodes(path: Path) -> Iterator[str]:
    rows, setting = load(path)
    predicted = {(row.case, row.size): row.microseconds for row in rows if row.method == PREDICTED}

    def cells(row: Row) -> list[str]:
        kind, tokens = kind_and_tokens(row)
        where = [kind, f"{tokens:,}", str(row.size)]
        if (row.case, row.size) not in predicted:
            return [*where, row.note or _time(row.microseconds), "", "", ""]
        prediction, error = predicted[row.case, row.size], "" if row.error is None else f"{row.error:.1e}"
        return [*where, _time(row.microseconds), _time(prediction), f"{prediction / row.microseconds - 1:+.0%}", error]

    ours = sorted((row for row in rows if row.method == OURS), key=_order)
    columns = "Time of a", "Context", "Nodes", "Measured", "Predicted", "Error of `plan`", "Attention's error"
    yield f"The job had {setting}. The predictions come from [this profile]({PROFILE})."
    yield f"![The times on each number of nodes]({path.stem}.png)"
    yield _table(columns, map(cells, ours))
    yield "Attention is compared with float64 at the shortest context, unless that has more than 32K tokens."


def _order(row: Row) -> tuple[bool, int]:
    kind, tokens = kind_and_tokens(row)
    return kind == "prefill", tokens


def _server(path: Path) -> Iterator[str]:
    rows, _ = load(path)
    yield "The server runs on all ranks, and is timed at an HTTP client. For streams, it is the time per token."
    yield f"![The server's times]({path.stem}.png)"
    yield _table(("Case", "Method", "Time"), ([row.case, row.method, _time(row.microseconds)] for row in rows))


def _doctor(path: Path) -> Iterator[str]:
    yield "This is the output of `treedecode doctor` on all ranks."
    yield f"```text\n{path.read_text(encoding='utf-8', errors='replace').strip()}\n```"


def _time(microseconds: float) -> str:
    return f"{microseconds / 1e3:,.1f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:,.2f} s"


def _table(columns: tuple[str, ...], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))
