"""The kernel that finds the largest logits, against torch on the host."""

import pytest

torch = pytest.importorskip("torch")
greedy = pytest.importorskip("treedecode.transformers.greedy").greedy
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("vocabulary", [1, 101, 1024, 50_257, 128_256])
def test_it_takes_the_first_largest_and_marks_rows_that_are_not_finite(dtype, vocabulary):
    torch.manual_seed(0)
    padded = torch.randn(10, vocabulary + 3).to(dtype)
    padded[:, vocabulary:] = torch.inf
    logits, middle = padded[:, :vocabulary], vocabulary // 2
    logits[1] = logits[1].round()  # It has many ties.
    logits[2] = -1 - logits[2].abs()
    logits[3, :middle], logits[3, middle:] = -0.0, 0.0
    logits[4, :-1] = -torch.inf
    logits[5, -1] = torch.finfo(dtype).max
    logits[6], logits[7, middle], logits[8, middle], logits[9, -1] = -torch.inf, torch.inf, torch.nan, -torch.nan
    largest, tokens = greedy(padded.cuda()[:, :vocabulary], "cuda:0")
    expected_largest, expected_tokens = greedy(logits)
    assert tokens.tolist() == expected_tokens.tolist() == [*logits[:6].argmax(dim=1).tolist(), -1, -1, -1, -1]
    torch.testing.assert_close(largest.cpu(), expected_largest.float(), rtol=0, atol=0, equal_nan=True)
