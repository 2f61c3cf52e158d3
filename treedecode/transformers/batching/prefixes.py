"""A radix tree of the cached token ids. Each node holds a fork that nobody writes to, so nodes share their pages."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ...api.sequence import Sequence
from ..padding import common_prefix

MOST_NODES = 2048
# A fork's page table takes 1/8192 of the bytes that it lists. All tables together may list the cache so many times.
MOST_LISTINGS = 128


@dataclass(eq=False)
class Node:
    """`tokens` lead here from the parent, and `length` counts them from the root. A root has neither tokens nor `seq`.

    `seq` has the first `held` of all those tokens. They may be fewer, if the model can go on only from a mark.
    """

    parent: "Node | None"
    tokens: np.ndarray
    length: int = 0
    seq: Sequence | None = None
    used: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)
    salt: str = ""
    held: int = 0

    def path(self) -> Iterator["Node"]:
        """Yields this node and its ancestors."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def longest(self) -> "Node":
        """Returns the node of its path that holds the most."""
        return max(self.path(), key=lambda node: node.held)

    def all_tokens(self) -> np.ndarray:
        return np.concatenate([node.tokens for node in self.path()][::-1])


class PrefixIndex:
    def __init__(self, capacity_tokens: int, nearest: Callable[[Sequence, int], int]) -> None:
        """`nearest` says how many of a sequence's first tokens a fork can go on from."""
        self._nearest = nearest
        self._most_listed, self._clock = MOST_LISTINGS * capacity_tokens, itertools.count(1)
        self._roots: dict[str, Node] = {}
        self._nodes: list[Node] = []

    def shared(self, salt: str, tokens: np.ndarray) -> int:
        """Counts the leading tokens that are cached."""
        node, length = self._walk(salt, tokens)
        if not (node and node.seq and node.parent):
            return 0
        return max(self._nearest(node.seq, min(length, node.held)), node.parent.longest().held)

    def take(self, salt: str, tokens: np.ndarray) -> Node | None:
        """Returns the node of the longest cached prefix, and marks it as used."""
        node, length = self._walk(salt, tokens)
        if not node or not length:
            return None
        if length < node.length:
            node = self._split(node, length)
        self._touch(node)
        return node

    def add(self, salt: str, tokens: np.ndarray, seq: Sequence) -> Node | None:
        """`seq` begins with these tokens, and stays the caller's. Returns their node."""
        node = self.take(salt, tokens)
        if not len(tokens):
            return None
        start, held = node.length if node else 0, self._nearest(seq, len(tokens))
        if node and (start == len(tokens) or not node.children):  # A chunk extends the leaf of the one before.
            node.tokens = np.concatenate([node.tokens, tokens[start:]])
        else:
            parent = node or self._roots.setdefault(salt, Node(None, np.empty(0, np.int32)))
            node = parent.children[int(tokens[start])] = Node(parent, tokens[start:].copy(), salt=salt)
            self._nodes.append(node)
        node.length = len(tokens)
        if not node.seq or held > node.held:
            self._hold(node, seq, held)
        self._touch(node)
        while len(self._nodes) > MOST_NODES or sum(each.length for each in self._nodes) > self._most_listed:
            self._remove(self.leaves()[0])
        return node

    def _hold(self, node: Node, seq: Sequence, tokens: int) -> None:
        earlier, node.seq, node.held = node.seq, seq.fork(tokens), tokens
        if earlier:
            earlier.free()

    def leaves(self) -> list[Node]:
        """The least recently used comes first."""
        return sorted((node for node in self._nodes if not node.children), key=lambda node: node.used)

    def evictable(self, kept: Iterable[Node]) -> int:
        """Counts the tokens that do not lead to any of the `kept` nodes."""
        pinned = _with_ancestors(kept)
        return sum(len(node.tokens) for node in self._nodes if node not in pinned)

    def evict(self, tokens: int, kept: Iterable[Node] = ()) -> bool:
        """Drops up to so many tokens from the end of the least recently used prefix. Returns whether there was one."""
        pinned = _with_ancestors(kept)
        leaf = next((node for node in self.leaves() if node not in pinned), None)
        if leaf and leaf.seq and tokens < len(leaf.tokens):
            leaf.tokens, leaf.length = leaf.tokens[:-tokens], leaf.length - tokens
            leaf.held = self._nearest(leaf.seq, min(leaf.length, leaf.held))
            leaf.seq.truncate(leaf.held)
        elif leaf:
            self._remove(leaf)
        return leaf is not None

    def _walk(self, salt: str, tokens: np.ndarray) -> tuple[Node | None, int]:
        """Returns the last node that the tokens reach into, and how many of them are cached."""
        node, length = self._roots.get(salt), 0
        while node and length == node.length < len(tokens) and (child := node.children.get(int(tokens[length]))):
            node, length = child, length + common_prefix(child.tokens, tokens[length:])
        return node, length

    def _split(self, node: Node, length: int) -> Node:
        """Returns a new parent that ends at `length`."""
        assert node.parent
        assert node.seq
        head, tail = (part.copy() for part in np.split(node.tokens, [length - node.parent.length]))
        upper = Node(node.parent, head, length, None, node.used, {int(tail[0]): node}, node.salt)
        self._hold(upper, node.seq, self._nearest(node.seq, min(length, node.held)))
        node.parent.children[int(head[0])], node.parent, node.tokens = upper, upper, tail
        self._nodes.append(upper)
        return upper

    def _touch(self, node: Node) -> None:
        now = next(self._clock)
        for each in node.path():
            each.used = now

    def _remove(self, leaf: Node) -> None:
        assert leaf.parent
        assert leaf.seq
        leaf.seq.free()
        self._nodes.remove(leaf)
        del leaf.parent.children[int(leaf.tokens[0])]
        if not (leaf.parent.parent or leaf.parent.children):
            del self._roots[leaf.salt]


def _with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    return {each for node in set(nodes) for each in node.path()}
