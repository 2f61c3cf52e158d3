"""The flags of `Engine`, `spawn` and the service. One entry here gives a flag its default, its check and its help."""

# ruff: noqa: RUF009
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from . import checks
from .errors import InvalidRequest
from .kernels.abi import BLOCK_BYTES, STEP_SEQUENCES
from .sizes import format_size, parse_size

CPU_KERNELS = ("portable", "avx2", "avx512")
MODEL_DTYPES = ("float32", "float16", "bfloat16")
CACHE_DTYPES = (*MODEL_DTYPES, "int8", "float8_e4m3")
WEIGHTS_HELP = (
    "One copy of the weights on each node (node), over all ranks (all) or on each rank (replicated), or auto."
)
DEFAULT_ENDPOINT_HELP = "$TREEDECODE_ENDPOINT, else treedecode-endpoint.json"
SomeSettings = TypeVar("SomeSettings", bound="Settings")


def flag(default: Any, parse: Callable[[str, Any], Any], help: str, shown_default: str = "", text: bool = False) -> Any:
    """`parse` takes the flag's name and value. With `text`, the command line hands it the string as it was typed."""
    metadata = {"parse": parse, "help": help, "shown_default": shown_default, "text": text}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def default_endpoint() -> str:
    return os.environ.get("TREEDECODE_ENDPOINT") or "treedecode-endpoint.json"


def _between(low: int, high: int) -> Callable[[str, Any], int]:
    return partial(checks.integer, low=low, high=high)


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    return partial(checks.choice, choices=choices)


def _device(name: str, value: Any) -> str:
    is_one_gpu = isinstance(value, str) and re.fullmatch(r"cuda:[0-9]{1,3}", value)
    return value if is_one_gpu else checks.choice(name, value, ("auto", "cpu", "cuda"))


def _text(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, Path) else value
    if not (isinstance(text, str) and text.strip() and text.isprintable()):
        raise InvalidRequest(f"{name} must be one line of text, not {checks.shown(value)}")
    return text


def _api_key(name: str, value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]+", value)):
        raise InvalidRequest(f"{name} must be printable ASCII without spaces, since it travels in an HTTP header")
    return value


def api_key_in_environment() -> str | None:
    key = os.environ.get("TREEDECODE_API_KEY")
    return _api_key("$TREEDECODE_API_KEY", key) if key else None


def api_key_of(settings: "ServiceSettings") -> str | None:
    return settings.api_key or api_key_in_environment()


def parse_rope_scaling(text: str | None) -> Any:
    """The model's configuration decides which keys are right."""
    try:
        return None if text is None else dict(**json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"--rope-scaling must be a JSON object, not {checks.shown(text)}") from error


def _rope_scaling(name: str, value: Any) -> str:
    return json.dumps(parse_rope_scaling(value))


def _cache_size(name: str, value: Any) -> int:
    if (size := parse_size(name, value)) < BLOCK_BYTES:
        raise InvalidRequest(f"{name} must be at least {format_size(BLOCK_BYTES)}, not {checks.shown(value)}")
    return size


@dataclass(frozen=True)
class Settings:
    device: str = flag("auto", _device, "auto, cpu, cuda, or cuda:N for one GPU. auto takes GPUs if CuPy sees any.")
    cache_size: int | None = flag(
        None,
        _cache_size,
        "The size of each rank's cache, such as 512MiB or 60GB.",
        "75% of free GPU memory or 50% of free host memory, divided among the ranks that share it",
        text=True,
    )
    threads: int | None = flag(None, _between(1, 1024), "Threads per CPU rank.", "the rank's share of the cores")
    ranks_per_node: int | None = flag(None, _between(1, 1 << 20), "Group ranks as if on separate nodes of this size.")
    head_groups: int = flag(1, _between(1, 1024), "Split the KV heads over this many groups of ranks.")
    cpu_ranks: int = flag(0, _between(0, 1 << 20), "CPU ranks per node, which take what its GPUs cannot hold.")
    combine: str = flag(
        "auto",
        _one_of("auto", "peer", "host"),
        "How a node's GPUs merge: peer (CUDA IPC), host, or auto for the faster.",
    )
    kernel: str = flag(
        "auto", _one_of("auto", *CPU_KERNELS), "auto, portable (no tensor cores or vector extensions), avx2 or avx512."
    )
    rank_timeout: float = flag(300.0, checks.seconds, "Seconds that a rank may be unresponsive before the job ends.")
    state_dir: Path | None = flag(
        None, checks.path, "Where snapshots and the checkpoint go. Every rank must see it.", text=True
    )
    restore: bool = flag(False, checks.flag, "Start from the state directory's checkpoint.")

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def gpu_index(self) -> int | None:
        return int(self.device.partition(":")[2]) if ":" in self.device else None

    @classmethod
    def parse(cls: type[SomeSettings], flags: dict[str, Any]) -> SomeSettings:
        """Checks the flags as a caller gave them. None stands for the default."""
        checks.known_keywords("flag", flags, declared := cls.__dataclass_fields__)
        given = {name: value for name, value in flags.items() if value is not None}
        settings = cls(**{name: declared[name].metadata["parse"](name, value) for name, value in given.items()})
        if settings.restore and not settings.state_dir:
            raise InvalidRequest("restore needs the state_dir (--state-dir) that holds the checkpoint")
        if "checkpoint_every" in given and not settings.state_dir:
            raise InvalidRequest("checkpoint_every needs a state_dir (--state-dir) to write to")
        if settings.cpu_ranks and settings.device == "cpu":
            raise InvalidRequest("cpu_ranks adds CPU ranks to GPU ranks, and device is cpu: use device auto")
        return settings


@dataclass(frozen=True)
class ServiceSettings(Settings):
    host: str = flag("127.0.0.1", lambda _, value: checks.name(value), "The address to listen on.")
    port: int = flag(0, _between(0, 65535), "The port to listen on. 0 takes any free port.")
    endpoint_file: Path = flag(
        lambda: checks.path("endpoint_file", default_endpoint()),
        checks.path,
        "Where clients find the address and the token.",
        DEFAULT_ENDPOINT_HELP,
        text=True,
    )
    metrics_port: int | None = flag(None, _between(0, 65535), "Serve Prometheus metrics on this port of --host.")
    checkpoint_every: float | None = flag(
        None, checks.seconds, "Seconds between checkpoints.", "on SIGUSR1 and at exit"
    )
    model: str | None = flag(None, _text, "Serve this model, a folder or a name on the Hugging Face hub.")
    revision: str | None = flag(None, _text, "The model's branch, tag or commit on the hub.")
    rope_scaling: str | None = flag(
        None, _rope_scaling, 'A change to the RoPE, as in {"rope_type": "yarn", "factor": 4}.'
    )
    served_model_name: str | None = flag(None, _text, "The name by which clients ask for the model.", "--model")
    http_port: int | None = flag(None, _between(0, 65535), "The port of the HTTP API.", "any free port")
    api_key: str | None = flag(
        None, _api_key, "The key of the HTTP API.", "$TREEDECODE_API_KEY, else the endpoint file's token"
    )
    chat_template: Path | None = flag(None, checks.path, "A Jinja file to use as the chat template.", text=True)
    max_model_len: int | None = flag(
        None, _between(2, 2**31 - 1), "The most tokens of a prompt and its answer.", "what model and cache allow"
    )
    max_num_seqs: int | None = flag(None, _between(1, STEP_SEQUENCES), "The most answers in progress at once.", "64")
    dtype: str | None = flag(None, _one_of("auto", *MODEL_DTYPES), "The model's dtype.", "the checkpoint's")
    cache_dtype: str | None = flag(None, _one_of(*CACHE_DTYPES), "The cache's dtype.", "the model's")
    weights: str | None = flag(None, _one_of("auto", "node", "all", "replicated"), WEIGHTS_HELP, "auto")
    chunk_tokens: int | None = flag(None, _between(1, 1 << 20), "The most tokens to prefill in one call.", "4096")

    def __post_init__(self) -> None:
        names = list(self.__dataclass_fields__)
        for name in names[names.index("model") + 1 :]:
            if getattr(self, name) is not None and not self.model:
                raise InvalidRequest(f"{name} (--{name.replace('_', '-')}) needs a model (--model) to serve")
        if self.model and self.cpu_ranks:
            raise InvalidRequest("every rank runs the model, so it cannot be served with cpu_ranks (--cpu-ranks)")
