"""Runs llama.cpp on CPUs, with the same weights as `bench model`. It needs `llama-bench` and the package `gguf`."""

import itertools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch

from ... import Error
from ..harness import Row
from .model_peers import STEPS

DTYPES = {torch.bfloat16: gguf.GGMLQuantizationType.BF16, torch.float16: gguf.GGMLQuantizationType.F16}
TRIAL_TOKENS = 256  # The types of the weights compete on so many.


def write_model(model: Any, dtype: torch.dtype, path: Path) -> None:
    """llama.cpp pairs other dims in its RoPE, which changes no time, so the rows are left in their order."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        theirs = str(names.get_name(name, try_suffixes=(".weight",)))
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.float().numpy())
        else:
            writer.add_tensor(theirs, weight.to(dtype).view(torch.uint8).numpy(), raw_dtype=DTYPES[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _microseconds(setting: list[str], *, prompt: int = 0, cached: int = 0) -> float:
    """Times a prefill of `prompt` tokens, or else one token after `cached`."""
    sizes = ["-p", str(prompt), "-n", str(0 if prompt else STEPS), "-d", str(cached)]
    warm_up = ["--no-warmup"] if prompt > TRIAL_TOKENS else []  # Its warm-up is the whole prompt once more.
    command = ["llama-bench", *setting, *sizes, *warm_up, "-r", "1" if prompt else "3", "-o", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"llama-bench has failed: {done.stderr[-300:]}")
    (result,) = json.loads(done.stdout)
    return min(result["samples_ns"]) / 1e3 / (1 if prompt else STEPS)


def rows(model: Any, lengths: list[int], threads: int, prefill: bool) -> Iterator[Row]:
    """The prefill and the token each get their fastest 16-bit type, and then run with both attention kernels."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {}
        for dtype, kind in DTYPES.items():
            write_model(model, dtype, path := Path(folder, kind.name))
            settings[kind.name] = ["-m", str(path), "-t", str(threads), "-ngl", "0"]
        for case, size in [("token", "cached"), *([("prefill", "prompt")] if prefill else [])]:
            times = {name: _microseconds(flags, **{size: TRIAL_TOKENS}) for name, flags in settings.items()}
            best = min(times, key=times.__getitem__)
            for length, flash in itertools.product(lengths, "10"):
                microseconds = _microseconds([*settings[best], "-fa", flash], **{size: length})
                yield Row(f"{case}-{length}", f"llama.cpp, -fa {flash}", microseconds, note=f"{best} weights")
