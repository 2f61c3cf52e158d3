"""The collectives of GPU ranks, which are queued on a stream."""
