"""launch/measure.sbatch measures every number of nodes and writes its report. No time is judged here."""

import sys

import pytest
from support import ROOT, command_line, run

from treedecode.bench.reporting import tables
from treedecode.planning import prediction, profile, shape


@pytest.mark.slow
@pytest.mark.cluster("--slurm")
def test_a_job_writes_a_report(tmp_path):
    for package in ("openai", "matplotlib"):
        pytest.importorskip(package)
    from treedecode.bench.serving.shapes import config_of

    variables = {"TREEDECODE_HOME": str(ROOT), "TREEDECODE_VENV": sys.prefix, "LOCAL": str(tmp_path)}
    flags = "--shape=tiny", "--tokens=64", "--weights=all", "--device=cpu", "--out=a report"
    run(
        ["sbatch", "--wait", ROOT / "launch" / "measure.sbatch", *flags],
        tmp_path,
        OMP_WAIT_POLICY="passive",
        **variables,
    )
    folder = tmp_path / "a report"
    rows = {(row.case, row.method, row.size): row for row in tables.load(folder / "nodes.tsv")[0]}
    sizes, machine = shape.from_config(config_of("tiny")), profile.load(str(folder / "profile.toml"))
    for nodes in (1, 2):
        plan, _ = prediction.choose(sizes, machine, 64, "bfloat16", nodes, "all")
        for case, seconds in {"token-64": plan.token_seconds(), "prefill-64": plan.prefill_seconds()}.items():
            assert rows[case, tables.PREDICTED, nodes].microseconds == pytest.approx(1e6 * seconds, abs=0.01)
            assert rows[case, "treedecode", nodes].microseconds > 0
        assert rows["token-64", "treedecode", nodes].error < 1e-2
    report = (folder / "report.md").read_text()
    for part in ("| token | 64 | 2 |", "| 32 streams at 8 |", "2 rank(s) on 2 node(s) under", "0 problem(s)"):
        assert part in report
    assert {path.name for path in folder.glob("*.png")} == {"nodes.png", "serve.png"}


def test_a_launcher_that_fails_is_in_the_report(tmp_path):
    for package in ("openai", "matplotlib"):
        pytest.importorskip(package)
    output = command_line("bench", "cluster", "--out", tmp_path, "--launcher=false", succeeds=False)
    assert "3 of 3 steps failed" in output
    assert "The step server has failed" in (tmp_path / "report.md").read_text()
