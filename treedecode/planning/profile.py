"""A machine's size and speed, read from a TOML file. cluster/README.md explains the fields."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import InvalidRequest
from ..sizes import parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SHIPPED = Path(__file__).parent / "profiles"


@dataclasses.dataclass(frozen=True)
class Profile:
    description: str
    sbatch: str
    device: str
    nodes: int
    ranks_per_node: int
    whole_nodes: bool
    memory: int
    read_gb_per_s: float
    attention_tflops: float
    matmul_tflops: float
    step_microseconds: float
    layer_microseconds: float
    eager_layer_microseconds: float
    node_microseconds: float
    network_microseconds: float
    network_gb_per_s: float
    dtype: str = "auto"
    fused_layer_microseconds: float = 0  # Unless this is given, the fused step is taken to be no faster.
    node_gb_per_s: float = 0  # Unless this is given, a node is taken to be no faster than the network.
    peer_group_size: int = 0  # All of a node's GPUs are peers unless this is given.
    shared_ranks: int = 0
    shared_sbatch: str = ""


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def load(name: str) -> Profile:
    """`name` is the path of a file, or the name of one of the profiles that come with treedecode."""
    path = SHIPPED / f"{name}.toml" if name in shipped_names() else Path(name)
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        given.pop("sources", None)
        fields = {field.name: field for field in dataclasses.fields(Profile)}
        checks.known_keywords("field", given, fields)
        if ("shared_ranks" in given) != ("shared_sbatch" in given):
            raise InvalidRequest("shared_ranks and shared_sbatch must be given together")
        wanted = [key for key, field in fields.items() if key in given or field.default is dataclasses.MISSING]
        return Profile(**{key: _checked(key, fields[key].type, given.get(key)) for key in wanted})
    except OSError as error:
        known = ", ".join(shipped_names())
        raise InvalidRequest(
            f"cannot read the profile {name!r} ({error.strerror}): name a file or one of {known}"
        ) from error
    except ValueError as error:
        raise InvalidRequest(f"in the profile {name!r}: {error}") from error


def save(machine: Profile, path: Path) -> None:
    """Writes a file for `load`. JSON writes strings, numbers and booleans as TOML does."""
    given = (field.name for field in dataclasses.fields(Profile) if getattr(machine, field.name) != field.default)
    lines = (f"{key} = {json.dumps(getattr(machine, key), ensure_ascii=False)}\n" for key in given)
    path.write_text("".join(lines), encoding="utf-8")


def _checked(field: str, kind: Any, value: Any) -> Any:
    if value is None:
        raise InvalidRequest(f"the field {field} is missing")
    if field == "device":
        return checks.choice(field, value, ("cuda", "cpu"))
    if field == "dtype":
        return checks.choice(field, value, ("auto", "float16", "bfloat16"))
    if field == "memory":
        return parse_size(field, str(value))
    if kind is int:
        return checks.integer(field, value, 1, 1 << 16)
    if kind is bool:
        return checks.flag(field, value)
    if kind is float and checks.number(field, value) <= 0:
        raise InvalidRequest(f"{field} must be above 0, not {value}")
    if kind is str and not (isinstance(value, str) and value.isprintable()):
        raise InvalidRequest(f"{field} must be one line of text, not {checks.shown(value)}")
    return value
