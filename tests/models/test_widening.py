"""16-bit models on CPUs without 16-bit instructions."""

import pytest
import torch
from long_context import new_model, one_pass
from tiny import prompt

import treedecode
from treedecode.transformers import Document, widening


class Products(torch.overrides.TorchFunctionMode):
    """Sees the calls that the inner mode of `widening` passes on."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.nn.functional.linear, torch.nn.functional.conv1d):
            self.dtypes.add(args[0].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "falcon_h1"])
def test_widened_products_are_as_accurate_as_the_stock_ones(monkeypatch, family, dtype):
    monkeypatch.setattr(widening, "is_slow", lambda given: given == dtype)
    monkeypatch.setattr(widening, "WIDENED_WEIGHTS", 1)
    model, ids = new_model(family, intermediate_size=600).to(dtype), prompt(60)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    with (
        treedecode.Engine(device="cpu", cache_size="8MiB") as engine,
        Document(model, engine) as document,
        Products() as products,
    ):
        ours = document.score(ids)
    assert products.dtypes == {torch.float32}
    stock, exact = (
        one_pass(model.to(kind), ids)[:-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        for kind in (dtype, torch.float32)
    )
    assert (ours - exact).norm() < 2 * (stock - exact).norm()
