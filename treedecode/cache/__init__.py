"""Which rank holds a page, and which blocks of its pool."""
