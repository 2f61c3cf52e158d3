"""Rank 0 talks to the clients and orders their requests. The other ranks share only `handlers`."""
