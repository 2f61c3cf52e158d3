"""The paged KV cache: it assigns pages to ranks, and maps each rank's pages to blocks of its memory pool."""
