"""The kernels that take the place of stock code in a CUDA graph."""

import copy

import long_context
import pytest
import torch
from tiny import prompt
from transformers import DynamicCache

from treedecode.transformers.shortcuts import with_shortcuts

pytestmark = pytest.mark.gpu


def decoded(model, run):
    """Returns the logits of 20 steps of three sequences."""
    ids, cache = prompt(90, device="cuda").view(3, 30), DynamicCache(config=model.config)
    with torch.no_grad():
        model(ids[:, :10], past_key_values=cache)
        return run(lambda: torch.cat([model(ids[:, [i]], past_key_values=cache).logits[:, 0] for i in range(10, 30)]))


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("qwen3_5_text", {"delta_rule", "product"}),
        ("qwen3_next", {"delta_rule", "product"}),
        ("deepseek_v2", {"product"}),
    ],
)
def test_they_are_as_exact_as_the_stock_code(monkeypatch, family, kernels):
    from treedecode.kernels.cuda import product

    model, used = long_context.new_model(family).cuda().bfloat16(), set()
    for name in kernels:
        launch = getattr(product.ModelKernels, name)
        monkeypatch.setattr(product.ModelKernels, name, lambda *given, f=launch: (used.add(f.__name__), f(*given)))
    exact = copy.deepcopy(model).float()
    with_shortcuts(exact, used.clear)
    expected = decoded(exact, lambda steps: steps())
    torch.testing.assert_close(decoded(exact, lambda steps: with_shortcuts(exact, steps)), expected, rtol=0, atol=1e-3)
    assert used == kernels
    ours, stock = decoded(model, lambda steps: with_shortcuts(model, steps)), decoded(model, lambda steps: steps())
    assert (ours - expected).norm(dim=1).median() < 1.1 * (stock - expected).norm(dim=1).median()
