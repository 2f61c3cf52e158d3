"""The client. It loads neither MPI, CuPy nor torch."""

from .store import Client, connect

__all__ = ["Client", "connect"]
