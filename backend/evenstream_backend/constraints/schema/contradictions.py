"""Proves that no value fits a set of schemas at once.

That finds unsatisfiable schemas, and shows that the branches of a `oneOf` exclude each other. It may miss a
contradiction, but it never invents one.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from evenstream_backend.constraints.schema.document import Document, Keywords, Schema, show
from evenstream_backend.constraints.schema.keywords import TYPES, check_forms, is_number

_MAX_STEPS = 500
_MAX_DEPTH = 12
_COUNTS = {"string": "Length", "array": "Items", "object": "Properties"}
_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", type(None): "null"}


def endless(definitions: dict[str, Schema], check_time: Callable[[], None], *, counts_false: bool = False) -> list[str]:
    """The references, among rewritten `definitions`, that no finite document satisfies.

    Without `counts_false`, only for want of an end to their recursion.
    """
    finite: set[str] = set()
    num_known = -1
    while len(finite) > num_known:
        check_time()
        num_known = len(finite)
        # A definition comes after its first user, so most are settled in one backward pass.
        for reference, schema in reversed(definitions.items()):
            if reference not in finite and can_end(schema, finite, counts_false=counts_false):
                finite.add(reference)
    return [reference for reference in definitions if reference not in finite]


def can_end(schema: Schema, finite: set[str], *, counts_false: bool) -> bool:
    if isinstance(schema, bool):
        return schema or not counts_false
    needed = list(schema.get("allOf", ()))
    if types_of(schema) == {"object"}:
        other = "patternProperties" in schema or schema.get("additionalProperties", True)
        needed += [schema.get("properties", {}).get(name, other) for name in schema.get("required", ())]
    if types_of(schema) == {"array"}:
        needed += [*schema.get("prefixItems", ()), schema.get("items", True)][: schema.get("minItems", 0)]
    return (
        ("$ref" not in schema or schema["$ref"] in finite)
        and all(can_end(part, finite, counts_false=counts_false) for part in needed)
        and any(can_end(branch, finite, counts_false=counts_false) for branch in schema.get("anyOf", [True]))
    )


class Prover:
    """Makes one proof, within a budget of steps."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._steps_left = _MAX_STEPS

    def contradiction(self, schemas: Sequence[tuple[Any, str]], depth: int = 0) -> str | None:
        """Why no value fits all of `schemas`, each given with its path."""
        parts: list[tuple[Keywords, str]] = []
        pending = list(schemas)
        while pending and self._steps_left > 0:
            self._steps_left -= 1
            node, path = pending.pop()
            if node is False:
                return "it is forbidden"
            if node is not True:
                check_forms(node, path)
                parts.append((node, path))
                pending += [] if node.get("nullable") else self._conjuncts(node, path)
        if pending or depth > _MAX_DEPTH:
            return None
        return self._in_keywords([part for part in parts if not part[0].get("nullable")], depth) or self._in_branches(
            parts, depth
        )

    def _conjuncts(self, node: Keywords, path: str) -> list[tuple[Any, str]]:
        target = self._document.resolve(node["$ref"]) if "$ref" in node else None
        parts = [(part, f"{path}.allOf[{index}]") for index, part in enumerate(node.get("allOf", ()))]
        return [*parts, target] if target else parts

    def _in_branches(self, parts: list[tuple[Keywords, str]], depth: int) -> str | None:
        """Splits at the first choice: every branch must contradict the rest."""
        for index, (node, path) in enumerate(parts):
            keyword = next((keyword for keyword in ("nullable", "anyOf", "oneOf") if node.get(keyword)), None)
            if keyword is None:
                continue
            rest = [(_own(other), where) for other, where in parts[:index] + parts[index + 1 :]]
            if keyword == "nullable":
                branches = [({"type": "null"}, path), ({**node, "nullable": False}, path)]
            else:
                rest.append(({name: value for name, value in _own(node).items() if name != keyword}, path))
                branches = [(branch, f"{path}.{keyword}[{at}]") for at, branch in enumerate(node[keyword])]
            reason = None
            for branch in branches:
                if not (reason := self.contradiction([*rest, branch], depth + 1)):
                    break
            return reason
        return None

    def _in_keywords(self, parts: list[tuple[Keywords, str]], depth: int) -> str | None:
        nodes = [node for node, _ in parts]
        types = set(TYPES).intersection(*(types_of(node) for node in nodes))
        if not types:
            return "its types exclude each other"
        values = _common_values(nodes)
        if values == []:
            return "its enum or const leaves no value"
        if values is not None:
            types &= {_type_of(value) for value in values}
            if not types:
                return f"{show(values[0])} is not of its type"
        reason = None
        for kind in sorted(types):
            reason = _in_bounds(nodes, kind) or (self._in_members(parts, depth) if kind == "object" else None)
            if not reason:
                break
        return reason

    def _in_members(self, parts: list[tuple[Keywords, str]], depth: int) -> str | None:
        required = dict.fromkeys(name for node, _ in parts for name in node.get("required", ()))
        most = min((node["maxProperties"] for node, _ in parts if "maxProperties" in node), default=len(required))
        if len(required) > most:
            return f"it requires {len(required)} properties, but maxProperties is {most}"
        for name in required:
            members = [member for node, path in parts if (member := _member(node, path, name))]
            # One schema alone has its own check.
            is_contested = len(members) > 1 or any(member is False for member, _ in members)
            if is_contested and (reason := self.contradiction(members, depth + 1)):
                return f"{show(name)} is required, but {reason}"
        return None


def types_of(node: Keywords) -> set[str]:
    """The types that `type` allows, with `integer` wherever there is `number`."""
    declared = node.get("type", TYPES)
    types = {declared} if isinstance(declared, str) else set(declared)
    return types | {"integer"} if "number" in types else types


def _own(node: Keywords) -> Keywords:
    """Without the schemas that `_conjuncts` has already listed."""
    listed = () if node.get("nullable") else ("$ref", "allOf")
    return {keyword: value for keyword, value in node.items() if keyword not in listed}


def _member(node: Keywords, path: str, name: str) -> tuple[Any, str] | None:
    if name in node.get("properties", ()):
        return node["properties"][name], f"{path}.properties.{name}"
    if "additionalProperties" in node and not node.get("patternProperties"):
        return node["additionalProperties"], f"{path}.additionalProperties"
    return None


def _type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_OF[type(value)]


def _common_values(nodes: list[Keywords]) -> list[Any] | None:
    lists = [node["enum"] for node in nodes if "enum" in node] + [[node["const"]] for node in nodes if "const" in node]
    if not lists:
        return None
    others = [set(map(_identity, values)) for values in lists[1:]]
    return [value for value in lists[0] if all(_identity(value) in other for other in others)]


def _identity(value: Any) -> object:
    """Equal for equal values: 1 is 1.0, but not true. Arrays and objects are told apart only by type."""
    return value if is_number(value) else type(value) if isinstance(value, dict | list) else json.dumps(value)


def _in_bounds(nodes: list[Keywords], kind: str) -> str | None:
    if kind in _COUNTS:
        lower, upper = [f"min{_COUNTS[kind]}"], [f"max{_COUNTS[kind]}"]
    elif kind in ("number", "integer"):
        lower, upper = ["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]
    else:
        return None
    lows, highs = (
        [(node[name], name) for node in nodes for name in names if is_number(node.get(name))]
        for names in (lower, upper)
    )
    if not lows or not highs:
        return None
    (low, low_name), (high, high_name) = max(lows), min(highs)
    if low > high or (low == high and "exclusive" in low_name + high_name):
        return f"{low_name} {low} and {high_name} {high} leave nothing between them"
    return None
