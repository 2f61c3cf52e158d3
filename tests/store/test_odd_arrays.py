"""An unusual array gives the result of a plain one, or is refused with its cause."""

import numpy as np
import pytest
from support import assert_exact, filled, refused, step_for

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")


def without_storage(tensor):
    (copy := tensor.clone()).untyped_storage().resize_(0)
    return copy


REFUSED = [
    ("layout torch.sparse_coo", lambda tensor: tensor.to_sparse()),
    ("layout torch.sparse_csr", lambda tensor: torch.atleast_2d(tensor).to_sparse_csr()),
    ("layout torch._mkldnn|integer dtype|bool dtype", lambda tensor: tensor.bfloat16().to_mkldnn()),
    ("nested tensor", lambda tensor: torch.nested.nested_tensor([tensor])),
    ("NestedTensor", lambda tensor: torch.nested.nested_tensor([tensor], layout=torch.jagged)),
    ("MaskedTensor", lambda tensor: torch.masked.masked_tensor(tensor, torch.ones_like(tensor, dtype=torch.bool))),
    ("qint8", lambda tensor: torch.quantize_per_tensor(tensor.float(), 0.1, 0, torch.qint8)),
    ("device meta", lambda tensor: tensor.to("meta")),
    ("without storage", without_storage),
]


def arguments(rng, seq):
    """Returns every array that a step can take, as torch tensors."""
    arrays = dict(zip("qkv", step_for(rng, seq, 4, 2), strict=True))
    arrays |= {"mask": rng.random((2, 5)) < 0.7, "depths": np.arange(2), "blocks": np.ones((1, 1), bool)}
    arrays |= {"alibi": rng.random(4), "sinks": rng.random(4)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def decode(seq, blocks, **arrays):
    return seq.decode(**arrays, blocks=(64, blocks))


def test_odd_tensors_are_refused_with_their_cause(store, rng):
    seq = filled(store, rng, 10)
    plain = arguments(rng, seq)
    for cause, convert in REFUSED:
        for name, tensor in plain.items():
            with refused(naming=rf"\b{name} .*({cause})"):
                decode(seq, **plain | {name: convert(tensor)})
    with refused(naming="q is a tensor without storage"):
        torch.vmap(seq.attend)(plain["q"][None])
    for scale in (torch.ones((), device="meta"), torch.nested.nested_tensor([torch.ones(1)])):
        with refused(naming="scale must be a finite number"):
            seq.attend(plain["q"], scale=scale)
    assert seq.length() == 10


def test_odd_tensors_in_place_of_lists_are_refused(store, rng):
    seq, nested = filled(store, rng, 10), torch.nested.nested_tensor([torch.ones(1, 5)])
    step = [[array] for array in step_for(rng, seq, 4)]
    for name, value in {"at": nested, "mask": nested, "depths": nested, "blocks": (64, nested)}.items():
        with refused(naming=f"{name} cannot be split"):
            store.decode([seq], *step, **{name: value})
    with refused(naming="retain cannot be split"):
        filled(store, rng, 0, retain=nested)


def test_subclasses_and_lazy_views_give_the_plain_result(store, rng):
    class Tagged(np.ndarray):
        def astype(self, *arguments, **keywords):
            raise TypeError("a subclass may redefine any method")

    def negated_view(tensor):
        return torch.complex(tensor, -tensor).conj().imag if tensor.is_floating_point() else tensor

    for convert in (
        lambda tensor: tensor.numpy().view(np.matrix if tensor.ndim == 2 else Tagged),
        lambda tensor: tensor.numpy().astype(tensor.numpy().dtype.newbyteorder()),
        lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()),
        negated_view,
    ):
        seq = filled(store, rng, 10)
        plain = arguments(rng, seq)
        out = decode(seq, **{name: convert(tensor) for name, tensor in plain.items()})
        q, k, v, blocks = (plain.pop(name).numpy() for name in ("q", "k", "v", "blocks"))
        assert np.array_equal(seq.read(0, 10), (k, v))
        assert_exact(seq, q, out, blocks=(64, blocks), **{name: tensor.numpy() for name, tensor in plain.items()})
