"""`load` gives each rank of an engine its share of a model."""

import copy
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.utils import tqdm

from .. import checks
from ..comm.shares import LAYOUTS, Share
from ..engine.engine import Engine, rank_of
from ..errors import Error, InvalidRequest
from ..models.checkpoint import Checkpoint, stored_dtype
from ..models.cut_model import check_runs, read_weights
from ..models.cuts import CannotCut, CutPlan, plan_cuts
from ..models.joining import cut_over_ranks
from ..settings import MODEL_DTYPES
from ..sizes import format_size
from .compatibility import check_config
from .loading import auto_class, check_revision, load_model
from .placing import Room
from .rope_scaling import scale_rope

log = logging.getLogger(__name__)
HUB_KEYWORDS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
BUILD_KEYWORDS = ("attn_implementation", "experts_implementation", "trust_remote_code")


def load(
    name_or_folder: str | os.PathLike[str], engine: Engine, *, dtype: Any = None, weights: str = "auto", **keywords: Any
) -> Any:
    """Returns a model on the engine's device, whose parameters are this rank's share. All ranks must call this.

    `weights` is "node" for a copy on each node, "all" for one copy over all ranks, "replicated" for a copy on each
    rank, or "auto". `rope_scaling` is merged into the model's RoPE. Other keywords are those of `from_pretrained`.
    """
    if not isinstance(engine, Engine):
        raise InvalidRequest(f"load needs an Engine, in whose ranks the model runs, not {type(engine).__name__}")
    if "device_map" in keywords:
        raise InvalidRequest("load puts the model on the engine's device: drop device_map")
    source, wanted = os.fspath(name_or_folder), checks.choice("weights", weights, ("auto", *LAYOUTS))
    if dtype not in (None, "auto"):
        keywords["dtype"] = getattr(torch, checks.choice("dtype", str(dtype).removeprefix("torch."), MODEL_DTYPES))
    topology = rank_of(engine).topology
    if len(set(map(tuple, topology.gather([source, wanted, str(dtype)])))) > 1:
        raise InvalidRequest("the ranks must all load the same model, with the same dtype and weights")
    check_revision(source, revision := keywords.get("revision"))
    rope_scaling = keywords.pop("rope_scaling", None)
    model = _Loader(source, engine, rope_scaling, keywords).load(wanted)
    model.name_or_path = model.config.name_or_path = source
    model.loaded_with = revision, rope_scaling  # A stored document says how to load it again.
    return model


class _Loader:
    def __init__(self, source: str, engine: Engine, rope_scaling: Any, keywords: dict[str, Any]) -> None:
        self._source, self._engine, self._topology = source, engine, rank_of(engine).topology
        self._folder, self._rope_scaling, self._keywords = source, rope_scaling, keywords
        if self._topology.size > 1:  # A single rank leaves the download to `from_pretrained`.
            hub = {name: keywords.pop(name) for name in HUB_KEYWORDS if name in keywords}
            subfolder = keywords.pop("subfolder", "")
            self._folder = str(Path(self._fetch(subfolder, hub), subfolder))
        self._model, self._unused = self._on_all_ranks(self._build_empty)

    def _on_all_ranks(self, make: Callable[[], Any]) -> Any:
        def explained() -> Any:
            try:
                return make()
            except Error:
                raise
            except Exception as error:  # The hub, JSON, safetensors and torch each raise their own kinds.
                raise InvalidRequest(f"cannot load the model {self._source!r}: {error}") from error

        return self._topology.together(explained, patient=True)

    def _on_rank_0(self, make: Callable[[], Any]) -> Any:
        """All ranks get the result."""
        return self._topology.gather(self._on_all_ranks(lambda: None if self._topology.rank else make()))[0]

    def _fetch(self, subfolder: str, hub: dict[str, Any]) -> str:
        """Rank 0 downloads. If a machine cannot see its files, that machine's first rank downloads them too."""
        topology = self._topology
        if topology.gather(os.path.isdir(self._source))[0]:
            return self._source
        folder = self._on_rank_0(lambda: _download(self._source, subfolder, hub))
        hub |= {"revision": Path(folder).name, "force_download": False}  # The folder's name is the commit.
        lacks = topology.host.rank == 0 and not os.path.isdir(folder)
        own = self._on_all_ranks(lambda: _download(self._source, subfolder, hub) if lacks else folder)
        return topology.gather(own, topology.host)[0]

    def _build_empty(self) -> tuple[Any, list[str]]:
        """Returns the model on the meta device, and the keywords that only `from_pretrained` knows."""
        given: dict[str, Any] = {"trust_remote_code": False} | self._keywords
        build = {name: given.pop(name) for name in BUILD_KEYWORDS if name in given}
        config, unused = given.pop("config", None), given
        if config is None or isinstance(config, str | os.PathLike):
            remote = {"trust_remote_code": build["trust_remote_code"], "return_unused_kwargs": True}
            config, unused = transformers.AutoConfig.from_pretrained(config or self._folder, **remote, **given)
        self._config = config = copy.deepcopy(config)
        if self._rope_scaling is not None:
            scale_rope(config, self._rope_scaling)
        check_config(config)
        dtype = given.get("dtype") or config.dtype or stored_dtype(Path(self._folder), config)
        with torch.device("meta"):
            model = auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, **build)
        return model, [name for name in unused if name in given and name != "dtype"]

    def load(self, wanted: str) -> Any:
        room, model, why_whole = Room(self._engine), self._model, None
        if wanted != "replicated" and self._topology.size > 1:
            plan, checkpoint, why_whole = self._on_all_ranks(self._plan)
            if plan:
                layout, shares = room.choose_cut(wanted, plan, model.dtype)
                if not (why_whole := self._on_rank_0(lambda: _why_not_run(model, plan, shares[0]))):
                    room.take_share(plan, shares, model.dtype)
                    cut_over_ranks(model, plan, self._engine, layout, shares)
                    return self._load_share(plan, checkpoint)
        if why_whole and wanted != "auto":
            raise InvalidRequest(f"the model {self._source!r} cannot be cut exactly: {why_whole}")
        if why_whole:
            self._log(logging.WARNING, f"every rank holds all weights, because the model cannot be cut: {why_whole}")
        # A quantised model is far smaller than its empty stand-in, so only loading it can tell whether it fits.
        is_quantised = getattr(model.config, "quantization_config", None) or "quantization_config" in self._keywords
        size = sum(weight.nbytes for weight in model.parameters())
        if not is_quantised:
            room.choose("replicated", 1, lambda _: size)
        room.take(size // 2 if is_quantised else size)
        # The configuration has taken the other keywords.
        passed = ("dtype", "subfolder", "quantization_config", *HUB_KEYWORDS, *BUILD_KEYWORDS, *self._unused)
        keywords = {name: value for name, value in self._keywords.items() if name in passed}
        return self._on_all_ranks(lambda: load_model(self._folder, self._config, self._engine.device, **keywords))

    def _plan(self) -> tuple[Any, Any, str | None]:
        """Returns the cuts and the checkpoint, or else why the model cannot be cut."""
        try:
            if self._unused:
                raise CannotCut(f"only from_pretrained knows the keyword {self._unused[0]}")
            if rank_of(self._engine).mesh.has_spares:
                raise CannotCut("the engine has cpu_ranks beside its GPUs")
            return plan_cuts(self._model), Checkpoint(self._folder, self._model), None
        except CannotCut as reason:
            return None, None, str(reason)

    def _load_share(self, plan: CutPlan, checkpoint: Checkpoint) -> Any:
        model, partition, share = self._model, self._model.partition, self._model.partition.share
        size, heads = format_size(plan.bytes_of(share, model.dtype)), f"{share.head_groups} head group(s)"
        self._log(
            logging.INFO, f"weights: {partition.layout}, cut over {share.parts} ranks in {heads}, {size} on rank 0"
        )
        with tqdm(desc="loading weights", unit="B", unit_scale=True, delay=2, disable=self._topology.rank > 0) as bar:

            def progress(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            self._on_all_ranks(lambda: read_weights(model, checkpoint, self._engine.device, progress))
        if os.path.exists(os.path.join(self._folder, "generation_config.json")):
            model.generation_config = self._on_all_ranks(
                lambda: transformers.GenerationConfig.from_pretrained(self._folder)
            )
        return model

    def _log(self, level: int, message: str) -> None:
        if self._topology.rank == 0:
            log.log(level, "%s", message)


def _why_not_run(model: Any, plan: CutPlan, share: Share) -> str | None:
    try:
        check_runs(model.config, plan, share)
    except CannotCut as reason:
        return str(reason)
    return None


def _download(name: str, subfolder: str, hub: dict[str, Any]) -> str:
    """A repository may hold its weights in several formats. Pickles are fetched only if it has no safetensors."""
    for weights in ("model*.safetensors", "pytorch_model*.bin"):
        patterns = [os.path.join(subfolder, pattern) for pattern in (weights, "*.json", "*.py")]
        folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub)
        if any(Path(folder, subfolder).glob(weights)):
            break
    return folder
