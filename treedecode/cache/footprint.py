"""How much of the cache a model's sequence takes."""

from ..api.geometry import MAX_TOKENS, Geometry
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..kernels.layout import divide_up

CHUNK_TOKENS = 4096  # A prefill calls the model on so many at once, by default.
SLACK_TOKENS = 1024  # A windowed layer keeps so many more than it sees, so that a question can be taken back.
MARK_SPACING = 40  # The tokens between two marks at intervals take so many times the bytes of one.
PAGES_OF_A_WINDOW = 2  # A window seldom begins or ends with a page.


def bytes_per_rank(geometry: Geometry, shards: int, tokens: int, at_once: int) -> int:
    """Returns the most that a rank needs if the tokens come in calls of `at_once`. `geometry` has its own heads."""
    blocks = 0
    for shape, retained in zip(geometry.shapes, geometry.retain or [None] * geometry.layers, strict=True):
        pages = divide_up(tokens, PAGE_TOKENS * shards)
        if retained:
            pages = min(pages, divide_up(retained + at_once, PAGE_TOKENS * shards) + PAGES_OF_A_WINDOW)
        blocks += shape.layout.blocks_for(pages)
    return blocks * BLOCK_BYTES


def token_bytes(geometry: Geometry) -> int:
    """Returns what each further token of a long sequence adds, over all ranks."""
    layers = zip(geometry.shapes, geometry.retain or [None] * geometry.layers, strict=True)
    return sum(shape.layout.page_bytes for shape, retained in layers if not retained) // PAGE_TOKENS


def mark_bytes(geometry: Geometry, state_numbers: int) -> int:
    """Returns what a mark takes over all ranks, once the windows have moved on."""
    layers = zip(geometry.shapes, geometry.retain or (), strict=False)
    windows = sum(shape.layout.page_bytes * (retained or 0) for shape, retained in layers) // PAGE_TOKENS
    return windows + 4 * state_numbers


def mark_interval(geometry: Geometry, state_numbers: int) -> int:
    each = token_bytes(geometry)
    return max(MARK_SPACING * mark_bytes(geometry, state_numbers) // each, PAGE_TOKENS) if each else MAX_TOKENS
