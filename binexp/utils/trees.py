"""Traversal of nested dataclasses, dicts and lists."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any


def get_field_values(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def replace_field_values(instance: Any, values: dict[str, Any]) -> Any:
    return replace(instance, **values)


def map_leaves(
    function: Callable[[Any], Any],
    tree: Any,
    *,
    get_children: Callable[[Any], dict[str, Any]] = get_field_values,
    build_dataclass: Callable[[Any, dict[str, Any]], Any] = replace_field_values,
    build_dict: Callable[[dict[Any, Any]], Any] = dict,
) -> Any:
    """Return a copy of `tree` with `function` applied to each leaf, depth first.

    A leaf is any value but a dataclass instance, a dict or a list. An instance becomes
    `build_dataclass(instance, children)`, where `children` is the mapped `get_children(instance)`.
    A dict becomes `build_dict` of its mapped items.
    """
    map_child = partial(
        map_leaves,
        function,
        get_children=get_children,
        build_dataclass=build_dataclass,
        build_dict=build_dict,
    )
    if is_dataclass(tree) and not isinstance(tree, type):
        children = {name: map_child(child) for name, child in get_children(tree).items()}
        return build_dataclass(tree, children)
    if isinstance(tree, dict):
        return build_dict({key: map_child(child) for key, child in tree.items()})
    if isinstance(tree, list):
        return [map_child(child) for child in tree]
    return function(tree)
