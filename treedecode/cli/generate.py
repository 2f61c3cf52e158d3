"""`treedecode generate` reads its flags, and chooses between model_run.py and generate_http.py."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from .. import checks
from ..cache.footprint import CHUNK_TOKENS
from ..comm.world import launched_ranks
from ..errors import InvalidRequest
from ..questions.question import MAX_NEW_TOKENS, Question
from ..settings import Settings, default_endpoint, parse_rope_scaling
from . import flags, model_run
from .generate_http import ServerRun
from .inputs import context_paths, read_document, read_on_rank_0, stored_settings
from .model_server import find_model_server, open_client
from .ranks import ending_all_ranks

# A model server has fixed these when it started.
SERVER_FLAGS = ("max_model_len", "dtype", "cache_dtype", "chunk_tokens", "device", "revision", "rope_scaling")
NOT_OVER_HTTP = {
    "verify": "the check needs the model in this process, so drop the flag, or pass --ranks 1 and --model",
    "raw": "the server would turn text into control tokens, so drop the flag, or pass --ranks 1 and --model",
} | dict.fromkeys(SERVER_FLAGS, "it was set when the server started, so give it to `treedecode serve`")
STREAMED_SETTINGS = {"max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop"}


def generate(
    invocation: Context,
    context: flags.ContextFiles = None,
    more: flags.MoreFiles = None,
    prompt: Annotated[list[str] | None, Option(help="A question. May be repeated; each is asked on its own.")] = None,
    prompts: Annotated[
        Path | None, Option(help="A file with a question on each line, or with objects if its name ends in .jsonl.")
    ] = None,
    output: Annotated[
        str | None, Option(help="Write the answers to this file as JSON Lines, or to - . A rerun adds only the rest.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help="A name on the Hugging Face hub, or a directory.", show_default="the document's or the server's"),
    ] = None,
    revision: flags.Revision = None,
    rope_scaling: flags.RopeScaling = None,
    encoding: flags.Encoding = None,
    system: Annotated[str | None, Option(help="A system message to put before the document.")] = None,
    raw: Annotated[bool, Option("--raw", help="Use no chat template, and continue the text.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in each answer.")] = MAX_NEW_TOKENS,
    max_model_len: flags.MaxModelLen = None,
    stop: Annotated[list[str] | None, Option(help="End an answer before this text. May be repeated.")] = None,
    samples: Annotated[int | None, Option(min=1, help="Sample so many answers to each question.")] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: Annotated[float | None, Option(help="Sample among tokens with this share of the top probability.")] = None,
    seed: flags.Seed = None,
    presence_penalty: Annotated[float | None, Option(help="For each token that the answer already has.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="For each time that the answer has a token.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="A factor for tokens of the prompt or the answer.")] = None,
    logit_bias: Annotated[str | None, Option(help='JSON with a bias for each token id, such as {"13": -5}.')] = None,
    min_tokens: Annotated[int | None, Option(help="No answer ends before so many tokens.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Run past the model's end tokens.")] = False,
    dtype: flags.ModelDtype = "auto",
    weights: flags.Weights = None,
    cache_dtype: flags.CacheDtype = None,
    name: Annotated[str | None, Option(help="Store the document, or use the stored one, in --state-dir.")] = None,
    verify: Annotated[bool, Option("--verify", help="Compare with the stock model and with float64.")] = False,
    chunk_tokens: flags.ChunkTokens = CHUNK_TOKENS,
    endpoint: flags.ModelEndpoint = None,
    ranks: flags.ModelRanks = None,
    device: flags.Device = "auto",
    cache_size: flags.CacheSize = None,
    state_dir: flags.StateDir = None,
) -> None:
    """Answer questions about a long document with a Hugging Face model. Without a question, only store the document.

    The model and its cache are cut over --ranks, or over the ranks of mpirun. Otherwise a running model server gets the
    text. Without one, the model runs in this process, and the cache goes to a running service if there is one.
    """
    with ending_all_ranks():
        layout = model_run.checked_layout(dtype, cache_dtype, weights)
        engine: dict[str, Any] = {"device": device, "cache_size": cache_size, "state_dir": state_dir}
        paths, uses_service = context_paths(context, more, prompts), _uses_service(endpoint, ranks, engine, name)
        if uses_service and weights is not None:
            raise InvalidRequest(
                "--weights does not apply to a running service, which has cut its own model or holds only the cache: "
                "drop --weights, or start ranks for it with --ranks or mpirun"
            )
        _check_inputs(invocation.params, bool(paths))
        settings = _settings(invocation.params)
        is_batch = bool(prompts or output or settings.keys() - STREAMED_SETTINGS)
        if verify and (is_batch or stop or not prompt):
            raise InvalidRequest("--verify needs --prompt, and no setting but a temperature, top-k, top-p and a seed")
        questions = _questions(prompt or [], prompts, None if paths else encoding, settings, is_batch)
        document = {"text": read_document(paths, encoding) if paths else "", "system": system, "raw": raw}
        if uses_service and (server := find_model_server(endpoint)):
            _refuse_flags_for_own_model(invocation, bool(questions), bool(paths and name))
            run = ServerRun(open_client(server, model), str(document["text"]), system, name)
            return run.answer_all(questions, output) if is_batch else run.stream(questions)
        if uses_service and (is_batch or not paths):
            raise InvalidRequest(
                "this service holds only caches, so it needs --context and answers only --prompt with plain sampling: "
                "start a model server, or pass --ranks"
            )
        stored = _stored_settings(state_dir, name, needs_text=not paths, must_write=not questions)
        job = _text_job(invocation.params, document if paths else None, stored)
        if is_batch:
            kind, job = "batch", job | {"questions": list(map(vars, questions)), "output": output or (prompts and "-")}
        elif questions:
            kind, job = "stream", job | {"questions": prompt, "settings": settings, "verify": verify}
        else:
            kind = "store"
        request = model_run.Request(kind, job, engine, stored.get("dtype", dtype) if dtype == "auto" else dtype, layout)
        return model_run.run_with_service(request, endpoint) if uses_service else model_run.run_on(ranks, request)


def _text_job(given: dict[str, Any], document: dict[str, Any] | None, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords of a `TextJob`. What the flags leave open is taken from the stored document."""
    if (source := given["model"] or stored.get("model")) is None:
        raise InvalidRequest("--model is needed, unless the document is stored or a model server answers")
    keywords = document or {key: stored[key] for key in ("text", "system", "raw")}
    keywords |= {key: given[key] for key in ("name", "chunk_tokens", "max_model_len")}
    scaling = given["rope_scaling"]
    return {
        "source": source,
        "revision": given["revision"] or (stored.get("revision") if source == stored.get("model") else None),
        "rope_scaling": stored.get("rope_scaling") if scaling is None else parse_rope_scaling(scaling),
        "is_stored": document is None,
        "document": keywords | {"cache_dtype": given["cache_dtype"] or stored.get("cache_dtype")},
    }


def _check_inputs(given: dict[str, Any], has_context: bool) -> None:
    has_questions = bool(given["prompt"] or given["prompts"])
    problems = {
        "give the document with --context, or the --name of a stored one": not (has_context or given["name"]),
        "give questions with --prompt or --prompts, or a --name to store": not (has_questions or given["name"]),
        "give either --prompt or --prompts": given["prompt"] and given["prompts"],
        "--output needs questions, from --prompt or --prompts": given["output"] is not None and not has_questions,
        "--output must name a file, or be -": given["output"] == "",
        "a stored document has its own --system and --raw: drop them, or give its --context too": (
            (given["system"] is not None or given["raw"]) and not has_context
        ),
        "--encoding needs a file to read": given["encoding"] and not (has_context or given["prompts"]),
    }
    if problem := next((problem for problem, is_found in problems.items() if is_found), None):
        raise InvalidRequest(problem)


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given and that apply to each question."""
    names = STREAMED_SETTINGS | {"min_p", "min_tokens", *(name for name in given if name.endswith("_penalty"))}
    settings = {name: given[name] for name in names} | {
        "n": given["samples"],
        "stop": list(given["stop"] or ()) or None,
    }
    try:
        settings["logit_bias"] = given["logit_bias"] and json.loads(given["logit_bias"])
    except ValueError:
        raise InvalidRequest(f"--logit-bias must be JSON, not {checks.shown(given['logit_bias'])}") from None
    settings["ignore_eos"] = given["ignore_eos"] or None
    return {name: value for name, value in settings.items() if value is not None}


def _questions(
    typed: list[str], path: Path | None, encoding: str | None, settings: dict[str, Any], is_batch: bool
) -> list[Question]:
    if not (typed or path) and settings != {"max_new_tokens": MAX_NEW_TOKENS}:
        raise InvalidRequest("the flags for sampling and stopping need questions, from --prompt or --prompts")
    for text in (*typed, *settings.get("stop", ())):
        checks.text("the prompt", text)
    if is_batch:
        model_run.check_installed("pydantic", "msgspec")
        from ..questions.question_file import checked_questions, read_questions

        return read_on_rank_0(
            lambda: read_questions(path, encoding, settings) if path else checked_questions(typed, settings)
        )
    checks.sampling(*map(settings.get, ("temperature", "top_k", "top_p", "seed")))
    checks.stop_strings(settings.get("stop", []))
    fields = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in settings.items()}
    return [Question(number, text, fields) for number, text in enumerate(typed, 1)]


def _stored_settings(state_dir: str | None, name: str | None, needs_text: bool, must_write: bool) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        assert name
        folder = checks.path("--state-dir", state_dir)
        if must_write and folder.exists() and not os.access(folder, os.W_OK):
            raise InvalidRequest(f"cannot store the document, since {folder} is not writable")
        return stored_settings(folder, name, needs_text)

    return read_on_rank_0(read) if state_dir else {}


def _refuse_flags_for_own_model(invocation: Context, has_questions: bool, would_store: bool) -> None:
    if would_store or not has_questions:
        raise InvalidRequest(
            "--name does not apply to a model server, except to ask about a document that is stored already: "
            "store it with --state-dir, or drop --name, since the server caches every prompt by itself"
        )
    for flag, advice in NOT_OVER_HTTP.items():
        if (source := invocation.get_parameter_source(flag)) and source.name != "DEFAULT":
            raise InvalidRequest(f"--{flag.replace('_', '-')} does not apply to a model server: {advice}")


def _uses_service(endpoint: str | None, ranks: int | None, given: dict[str, Any], name: str | None) -> bool:
    """Refuses flags that contradict each other about where the cache goes."""
    Settings.parse(given)
    if name is not None:
        checks.name(name)
    if sum((endpoint is not None, ranks is not None, launched_ranks() > 1)) > 1:
        raise InvalidRequest("--endpoint, --ranks and mpirun each choose where the cache goes: use one of them")
    wants_own = given["cache_size"] or given["state_dir"]
    has_service = "TREEDECODE_ENDPOINT" in os.environ or Path(default_endpoint()).exists()
    if endpoint is not None or (has_service and not (ranks or wants_own) and launched_ranks() == 1):
        if wants_own:
            raise InvalidRequest("a running service has its own --cache-size and --state-dir: drop them, or --endpoint")
        return True
    if (name is None) != (given["state_dir"] is None):
        raise InvalidRequest(
            "without a running service, --name and --state-dir keep the cache only together: give both"
        )
    return False
