"""The model server of `bench serve` and `bench cluster`. Its `--model` names a shape, which gets random weights."""

import dataclasses
import tempfile
from typing import Any

import typer

from ... import Engine
from ...engine.engine import rank_of
from ...models.cuts import plan_cuts
from ...service import job
from ...serving.server import ModelServer
from ...settings import ServiceSettings
from ...transformers.placing import Room
from ..serving import shapes


class RandomModelServer(ModelServer):
    def __init__(self, settings: ServiceSettings) -> None:
        self._shape, self._folder = str(settings.model), tempfile.TemporaryDirectory()
        for part in (shapes.config_of(self._shape), shapes.word_tokenizer(self._shape)):
            part.save_pretrained(self._folder.name)
        super().__init__(dataclasses.replace(settings, model=self._folder.name, served_model_name=self._shape))

    def _load_model(self, engine: Engine) -> Any:
        room, empty = Room(engine), shapes.whole_model(self._shape, "meta")
        if rank_of(engine).topology.size == 1:
            room.take(sum(weight.nbytes for weight in empty.parameters()))
            return shapes.whole_model(self._shape, engine.device)
        plan = plan_cuts(empty)
        layout, shares = room.choose_cut(str(self._settings.weights), plan, empty.dtype)
        room.take_share(plan, shares, empty.dtype)
        return shapes.cut_over(engine, self._shape, layout)


def serve(server: type[RandomModelServer]) -> None:
    def main(
        model: str = "",
        weights: str = "auto",
        cache_dtype: str | None = None,
        device: str = "auto",
        http_port: int = 0,
        endpoint_file: str = "",
        owner_pid: int | None = None,
    ) -> None:
        flags = {"model": model, "weights": weights, "cache_dtype": cache_dtype, "device": device}
        settings = ServiceSettings.parse(flags | {"http_port": http_port, "endpoint_file": endpoint_file})
        job.run(settings, owner_pid, server(settings))

    typer.run(main)


if __name__ == "__main__":
    serve(RandomModelServer)
