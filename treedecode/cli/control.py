"""Commands for a running service."""

from ..service.client import connect, stop_service
from . import flags
from .output import out, print_topology


def status(endpoint: flags.Endpoint = None) -> None:
    """Show a running service's ranks, memory and sequences."""
    with connect(endpoint) as client:
        stats, names = client.stats(), client.names()
    print_topology(stats)
    out.print(f"{stats['sequences']} sequence(s), {len(names)} of them named")
    for name in names:
        out.print(f"  {name}", soft_wrap=True)


def stop(endpoint: flags.Endpoint = None) -> None:
    """Stop a running service. Its sequences are lost."""
    stop_service(endpoint, timeout=60)
    out.print("stopped")
