from dataclasses import dataclass

from binexp.utils.trees import map_leaves


@dataclass(frozen=True)
class Node:
    left: object
    right: object


def test_map_leaves_preserves_structure():
    tree = Node([1, {"key": Node(2, None)}], (3, 4))

    assert map_leaves(str, tree) == Node(["1", {"key": Node("2", "None")}], "(3, 4)")


def test_dataclass_type_is_a_leaf():
    assert map_leaves(lambda leaf: leaf.__name__, [Node]) == ["Node"]
