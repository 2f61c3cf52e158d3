"""`treedecode score` reads its flags. score_job.py does the work."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..cache.footprint import CHUNK_TOKENS
from ..errors import InvalidRequest
from ..questions.text_files import files_of
from ..settings import Settings, parse_rope_scaling
from . import flags, model_run
from .inputs import context_paths, read_document, read_on_rank_0
from .output import check_writable
from .ranks import ending_all_ranks, refuse_under_mpirun

PLOT_FORMATS = (".png", ".pdf", ".svg")


def score(
    model: Annotated[str, Option(help="A name on the Hugging Face hub, or a directory.")],
    context: flags.ContextFiles,
    more: flags.MoreFiles = None,
    output: Annotated[
        str | None, Option(help="Write each token's log-probability here as JSON Lines, or to - .")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the loss against the position into this PNG, PDF or SVG.")] = None,
    revision: flags.Revision = None,
    rope_scaling: flags.RopeScaling = None,
    encoding: flags.Encoding = None,
    max_model_len: flags.MaxModelLen = None,
    dtype: flags.ModelDtype = "auto",
    weights: flags.Weights = None,
    cache_dtype: flags.CacheDtype = None,
    chunk_tokens: flags.ChunkTokens = CHUNK_TOKENS,
    ranks: flags.ModelRanks = None,
    device: flags.Device = "auto",
    cache_size: flags.CacheSize = None,
) -> None:
    """Measure a text's perplexity, and show how the loss changes as the context grows."""
    with ending_all_ranks():
        layout, paths = model_run.checked_layout(dtype, cache_dtype, weights), context_paths(context, more)
        engine: dict[str, Any] = {"device": device, "cache_size": cache_size}
        Settings.parse(engine)
        if ranks:
            refuse_under_mpirun()
        if plot:
            if plot.suffix.lower() not in PLOT_FORMATS:
                raise InvalidRequest(f"the name for --plot must end in one of {', '.join(PLOT_FORMATS)}")
            model_run.check_installed("matplotlib", extra="bench")
        files = [Path(name) for name in (output, plot) if name not in (None, "-")]
        read_on_rank_0(lambda: _check_outputs(files, files_of(paths)))
        document = {"cache_dtype": cache_dtype, "chunk_tokens": chunk_tokens, "max_model_len": max_model_len}
        job: dict[str, Any] = {"source": model, "revision": revision, "text": read_document(paths, encoding)}
        job |= {"document": document, "rope_scaling": parse_rope_scaling(rope_scaling)}
        job |= {"output": output, "plot": plot and str(plot)}
        model_run.run_on(ranks, model_run.Request("score", job, engine, dtype, layout))


def _check_outputs(files: list[Path], inputs: list[Path]) -> None:
    for file in files:
        check_writable(file)
        if file.exists() and any(path.exists() and file.samefile(path) for path in inputs):
            raise InvalidRequest(f"{file} is the text itself, which writing would destroy: name another file")
