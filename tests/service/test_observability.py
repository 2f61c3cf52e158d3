"""Logs, metrics and `treedecode status`."""

import json
import re
import urllib.request
from pathlib import Path

from processes import descendants
from prometheus_client.parser import text_string_to_metric_families
from support import command_line, eventually, filled, service, step_for, used_bytes

import treedecode

ODD_NAME = '[bold]%s {x} "\\ :smile: $(id)'


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics(tmp_path, rng):
    with service(tmp_path, 2, "--metrics-port=0") as (job, endpoint), treedecode.connect(endpoint) as client:
        url = next(found[0] for line in job.stdout if (found := re.search(r"http://127.0.0.1:\d+/metrics", line)))
        seq = filled(client, rng, 1000, name=ODD_NAME)
        for _ in range(7):
            seq.decode(*step_for(rng, seq, 2))
        used = used_bytes(client)
        eventually(lambda: [scrape(url)["treedecode_cache_used_bytes", rank] for rank in "01"] == used)
        samples = scrape(url)
    for phase in ("queue", "relay", "attend", "combine", "reply"):
        assert samples["treedecode_step_seconds_count", phase] == 7
        assert samples["treedecode_step_seconds_sum", phase] > 0
    assert [samples[f"treedecode_{name}",] for name in ("queue_depth", "clients", "sequences")] == [0, 1, 1]


def test_status_shows_names_as_they_are(endpoint, client, rng):
    seq = filled(client, rng, 1000, name=ODD_NAME, layers=2)
    assert re.search(f"{re.escape(ODD_NAME)} +1000 +2", command_line("status", "--endpoint", endpoint))
    status = json.loads(command_line("status", "--json", "--endpoint", endpoint))
    assert [(entry["name"], entry["tokens"]) for entry in status["named"]] == [(ODD_NAME, 1000)]
    assert [(rank["node"], rank["used_bytes"]) for rank in status["ranks"]] == [
        *zip((0, 0, 1), used_bytes(client), strict=True)
    ]
    seq.free()


def test_the_token_is_in_no_log_and_no_command_line(tmp_path):
    with service(tmp_path, 2) as (job, endpoint):
        token = json.loads(endpoint.read_text())["token"]
        for pid in descendants(job.pid):
            assert all(
                token.encode() not in Path(f"/proc/{pid}/{part}").read_bytes() for part in ("cmdline", "environ")
            )
        command_line("stop", cwd=tmp_path)
        log = job.communicate(timeout=60)[0]
    assert "rank 0 INFO serving" in log
    assert token not in log
