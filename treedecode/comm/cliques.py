"""Plans how the GPUs of a node merge when not every pair of them are peers, as on a node of 8 V100s."""

import itertools
from collections.abc import Sequence

Round = list[list[int]]  # Each inner list holds ranks that are all peers of each other.


def plan_rounds(reaches: Sequence[Sequence[bool]]) -> list[Round] | None:
    """`reaches[a][b]` says whether rank a can write to the GPU of rank b. Returns None if no plan is found.

    The first round merges within cliques. The second merges within teams that have one rank of each clique, in the
    order of the cliques, so that every rank ends with the same bits.
    """

    def joins(rank: int, group: list[int]) -> bool:
        return all(reaches[rank][other] and reaches[other][rank] for other in group)

    cliques: Round = []
    for rank in range(len(reaches)):
        clique = next((clique for clique in cliques if joins(rank, clique)), None)
        cliques.append([rank]) if clique is None else clique.append(rank)
    if len(cliques) == 1:
        return [cliques]
    teams = [[rank] for rank in cliques[0]]
    for clique in cliques[1:]:
        orders = itertools.permutations(clique) if len(clique) == len(teams) else ()
        if (order := next((order for order in orders if all(map(joins, order, teams))), None)) is None:
            return None
        teams = [[*team, rank] for team, rank in zip(teams, order, strict=True)]
    return [cliques, teams]
