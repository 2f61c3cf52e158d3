import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import typer
import typer.testing
from support import CAPTURES, DEVICES, assert_close, command_line, service

import treedecode
from treedecode import reference, serve
from treedecode.cli.main import app

FIRST_AND_SLOW_CAPTURES = [CAPTURES[0], *(pytest.param(path, marks=pytest.mark.slow) for path in CAPTURES[1:])]


@pytest.mark.parametrize("device", DEVICES)
def test_demo(device):
    output = command_line("demo", "--tokens=3000", "--ranks=3", "--ranks-per-node=2", f"--device={device}")
    for part in ("3 rank(s) on 2 node(s)", "time per step", "bandwidth", "error against float64"):
        assert part in output


@pytest.mark.parametrize("per_node", [1, 2])
def test_demo_with_waits_that_spin(per_node):
    """launch/test.sh makes the ranks of every other test sleep at once."""
    flags = "--tokens=300", "--ranks=2", f"--ranks-per-node={per_node}", "--device=cpu"
    assert "error against float64" in command_line("demo", *flags, OMP_WAIT_POLICY="")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 3, 4])
@pytest.mark.parametrize("path", FIRST_AND_SLOW_CAPTURES, ids=lambda path: path.stem[-7:])
def test_attend_on_real_tensors(tmp_path, path, ranks, device):
    command_line(
        "attend", path, "-o", tmp_path / "out.npy", f"--ranks={ranks}", f"--device={device}", "--cache-size=1GB"
    )
    capture = np.load(path)
    expected, _ = reference.attention(capture["q"], capture["k"], capture["v"], scale=float(capture["scale"]))
    assert_close(np.load(tmp_path / "out.npy"), expected, "float16")


def test_attend_keeps_the_precision_of_safetensors(tmp_path, rng):
    arrays = {name: rng.standard_normal((70, 2, 8)).astype(ml_dtypes.bfloat16) for name in "qkv"}
    safetensors.numpy.save_file(arrays, tmp_path / "in.safetensors")
    assert "70 bfloat16 tokens" in command_line("attend", "in.safetensors", "-o", "out", "--no-causal", cwd=tmp_path)
    assert_close(np.load(tmp_path / "out"), reference.attention(**arrays, causal=False)[0], "bfloat16")


GOOD = dict.fromkeys("qkv", np.ones((2, 2, 4), np.float32))


@pytest.mark.parametrize(
    ("arrays", "output", "cause"),
    [
        (None, "out.npy", "cannot read in.npz"),
        ({"q": GOOD["q"]}, "out.npy", "lacks k, v"),
        (GOOD | {"k": np.ones((1, 2, 2, 4))}, "out.npy", "k must have shape"),
        (GOOD | {"v": np.ones((2, 2, 4), int)}, "out.npy", "v must hold floating-point"),
        (GOOD | {"k": GOOD["k"].astype(ml_dtypes.bfloat16)}, "out.npy", "use .safetensors"),
        (GOOD | {"scale": np.ones(2)}, "out.npy", "scale must be"),
        (GOOD, "in.npz", "is the input file"),
        (GOOD, "absent/out.npy", "cannot write"),
    ],
)
def test_attend_names_what_is_wrong(tmp_path, arrays, output, cause):
    np.savez(tmp_path / "in.npz", **arrays) if arrays else (tmp_path / "in.npz").write_text("no archive")
    printed = command_line("attend", "in.npz", "-o", output, cwd=tmp_path, succeeds=False)
    assert cause in printed
    assert "Traceback" not in printed


def test_every_command_refuses_a_repeated_flag():
    def commands(command, path):
        for name, child in getattr(command, "commands", {}).items():
            yield from commands(child, [*path, name])
        if not hasattr(command, "commands"):
            yield command, path

    checked = 0
    for program in (app, serve.app):
        for command, path in commands(typer.main.get_command(program), []):
            for flag in [flag for flag in command.params if flag.param_type_name == "option" and not flag.multiple][:2]:
                value = [] if flag.is_flag else ["1"]
                arguments = [*path, flag.opts[0], *value, (flag.secondary_opts or flag.opts)[-1], *value]
                result = typer.testing.CliRunner().invoke(program, arguments, env={"COLUMNS": "200"})
                assert (result.exit_code, "more than once" in result.output) == (2, True), arguments
                checked += 1
    assert checked > 30


def test_status_and_stop(tmp_path):
    with service(tmp_path, 2) as (job, endpoint):
        with treedecode.connect(endpoint) as client:
            client.create(kv_heads=1, head_dim=1, dtype="float32", name="[bold]:smile:\u20ac")
        output = command_line("status", cwd=tmp_path, PYTHONIOENCODING="ascii")
        assert "2 rank(s) on 1 node(s)" in output
        assert "[bold]:smile:\\u20ac" in output
        command_line("stop", cwd=tmp_path)
        assert not endpoint.exists()
        assert job.wait(60) == 0
    assert "start the service" in command_line("status", cwd=tmp_path, succeeds=False)
