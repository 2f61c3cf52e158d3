"""The fused step's products against float64, in each kernel and at sizes that leave blocks and warps partly empty."""

import pytest

from treedecode.kernels import abi
from treedecode.kernels.product import GATED, PLAIN, QKV, RESIDUAL, Operands, ProductShape

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
HEAD_DIM, EPSILON, MARGIN = 24, 1e-5, 8
# Each has the rows of its matrices, and their columns.
SIZES = [(PLAIN, (101,), 4400), (QKV, (72, 24, 24), 2048), (GATED, (5003, 5003), 72), (RESIDUAL, (72,), 14336)]
BATCHES = [*(("bfloat16", tokens) for tokens in (1, 2, 3, 8, 13, 17, 32)), ("float16", 4), ("float32", 1)]


def expected_of(kind, weights, biases, x, gain, residual, rotations):
    if kind != RESIDUAL:
        gained = x * gain if x.dtype == torch.bfloat16 else x.double() * gain  # Tensor cores need it in 16 bits.
        x = gained * (x.double().square().mean(dim=1, keepdim=True) + EPSILON).rsqrt()
    products = [x.double() @ weight.double().T + bias for weight, bias in zip(weights, biases, strict=True)]
    if kind == GATED:
        return torch.nn.functional.silu(products[0]) * products[1]
    for index in (0, 1) if kind == QKV else ():
        rotated = torch.complex(*products[index].unflatten(1, (-1, HEAD_DIM)).chunk(2, dim=2)) * rotations[:, None]
        products[index] = torch.cat([rotated.real, rotated.imag], dim=2).flatten(1)
    return products[0] + residual if kind == RESIDUAL else torch.cat(products, dim=1)


@pytest.mark.parametrize(("dtype", "tokens"), BATCHES)
@pytest.mark.parametrize(("kind", "rows", "columns"), [*SIZES, (RESIDUAL, (72,), 0)])
def test_a_product(kind, rows, columns, dtype, tokens):
    from treedecode.kernels.cuda.product import model_kernels

    if torch.cuda.get_device_capability() < (8, 0) and dtype == "bfloat16":
        pytest.skip("this GPU has no tensor cores for bfloat16")

    def random(*shape, scale=1):
        return (scale * torch.randn(shape, device="cuda")).to(getattr(torch, dtype))

    def addresses(*tensors):
        return tuple(tensor.data_ptr() for tensor in tensors)

    torch.manual_seed(0)
    weights, biases = [random(n, columns, scale=max(columns, 1) ** -0.5) for n in rows], [random(n) for n in rows]
    x, gain, residual = random(tokens, columns + MARGIN, scale=3), random(columns), random(tokens, rows[0])
    x[:, columns:] = torch.nan
    rotations = torch.randn(tokens, HEAD_DIM // 2, dtype=torch.complex64, device="cuda").sgn()
    expected = expected_of(kind, weights, biases, x[:, :columns], gain, residual, rotations)
    y = torch.full((tokens + 1, expected.shape[1] + MARGIN), torch.inf, device="cuda")
    arrays = x.data_ptr(), x.stride(0), y.data_ptr(), y.stride(0), abi.DTYPE_CODES["float32"], gain.data_ptr()
    matrices = addresses(*weights), addresses(*biases), rows
    operands = Operands(*matrices, *arrays, EPSILON, *addresses(residual, rotations))
    shape = ProductShape(kind, abi.DTYPE_CODES[dtype], columns, tokens, kind != RESIDUAL, HEAD_DIM)
    model_kernels(0).product(torch.cuda.current_stream().cuda_stream, shape, operands)

    assert y[tokens].isinf().all()
    assert y[:, -MARGIN:].isinf().all()
    errors = (y[:tokens, :-MARGIN] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2e-5
