"""The flags that a service has and an `Engine` has not."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import InvalidRequest
from ..settings import FLAG_NAMES, Settings
from .endpoint import default_endpoint


@dataclass(frozen=True)
class ServiceOptions:
    endpoint_file: Path
    host: str = "127.0.0.1"
    port: int = 0
    metrics_port: int | None = None
    checkpoint_every: float | None = None


SERVICE_FLAG_NAMES = [field.name for field in fields(ServiceOptions)]


def parse_flags(flags: dict[str, Any]) -> tuple[Settings, ServiceOptions]:
    """None stands for the default."""
    checks.known_keywords("flag", flags, [*FLAG_NAMES, *SERVICE_FLAG_NAMES])
    settings = Settings.parse({name: value for name, value in flags.items() if name in FLAG_NAMES})
    given = {"endpoint_file": default_endpoint()} | {name: value for name, value in flags.items() if value is not None}
    options = ServiceOptions(**{name: parse(name, given[name]) for name, parse in PARSERS.items() if name in given})
    if options.checkpoint_every and not settings.state_dir:
        raise InvalidRequest("checkpoint_every needs a state_dir (--state-dir) to write to")
    return settings, options


def _port(what: str, value: Any) -> int:
    return checks.integer(what, value, 0, 65535)


PARSERS: dict[str, Any] = {
    "endpoint_file": checks.path,
    "host": lambda _, value: checks.name(value),
    "port": _port,
    "metrics_port": _port,
    "checkpoint_every": checks.seconds,
}
