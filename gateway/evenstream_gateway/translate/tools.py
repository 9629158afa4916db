"""`tools` and `tool_choice`, nested or flat, and the correction for every other layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from evenstream.errors import BadRequest
from evenstream.limits import MAX_TOOLS
from evenstream.v1 import inference_pb2 as pb
from evenstream_gateway.http.validation import Shape, at_most, json_text, kind_of, unchecked
from evenstream_gateway.translate import mistakes

TOOL_RENAMES = {
    r"(tools\[\d+\])\.(name|description|parameters|strict)": r"\1.function.\2",
    r"tool_choice\.name": "tool_choice.function.name",
    r"tool_choice\.mode": "tool_choice",
}

MODES = {"auto": pb.ToolChoice.MODE_AUTO, "none": pb.ToolChoice.MODE_NONE, "required": pb.ToolChoice.MODE_REQUIRED}
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_PARAMETERS_KEYS = ("parameters", "params", "input_schema", "schema", "json_schema", "arguments", "args")
_TELLING_KEYS = ("function", *_FUNCTION_KEYS, *_PARAMETERS_KEYS)
_CALLERS_TYPES = ("", "function", "custom", "namespace")
_CALLERS_KEYS = ("function", "parameters", "input_schema", "properties")
_OWN_KEYS = ("type", "name", "description", "strict", "output_schema", "input_examples")
_FLAT_TELLING_KEYS = ("function", "parameters", "params", "input_schema", "schema", "json_schema", "arguments", "args")


class Function(Shape):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Shape):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Shape):
    name: str


class NamedToolChoice(Shape):
    type: Literal["function"] = "function"
    function: FunctionName


Tools = Annotated[list[Annotated[Any, unchecked(Tool)]], at_most(MAX_TOOLS)]
ToolChoice = Annotated[Any, unchecked(Literal["auto", "none", "required"] | NamedToolChoice)]


class Toolbox:
    """The tools that the model is shown, where each stood in the request, and the hosted ones that were left out."""

    def __init__(self) -> None:
        self.tools: list[pb.Tool] = []
        self.origins: dict[str, str] = {}
        self.hosted: dict[str, str] = {}
        """Each one's type, by its field."""

    @property
    def ignored(self) -> list[str]:
        return [f"{field}={kind}" for field, kind in self.hosted.items()]

    def add(self, tool: pb.Tool, field: str) -> None:
        self.origins[f"tools[{len(self.tools)}]"] = field
        self.tools.append(tool)

    def leave_out_if_hosted(self, value: object, field: str) -> bool:
        """A provider defines such a tool by its type alone. An answer without it is right, unless it is demanded."""
        if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
            return False
        is_callers = kind in _CALLERS_TYPES or any(value.get(key) for key in _CALLERS_KEYS)
        if kind != "tool_search" and (is_callers or mistakes.meant(kind, _CALLERS_TYPES)):
            return False
        self.hosted[field] = kind[:50]
        return True

    def check_choice(self, choice: pb.ToolChoice | None) -> None:
        if not (self.hosted and choice and (choice.name or choice.mode == pb.ToolChoice.MODE_REQUIRED)):
            return
        if not any(choice.name in ("", tool.name) for tool in self.tools):
            message = (
                "tool_choice demands a call that none of your own tools can meet, and hosted ones such as "
                f"{next(iter(self.hosted.values()))!r} do not run here. Choose a tool that you run."
            )
            raise BadRequest(message, field="tool_choice", code="unsupported_value")


def check_tool_count(count: int) -> None:
    """For tools that come in several lists."""
    if count > MAX_TOOLS:
        raise BadRequest(f"tools has over {MAX_TOOLS} tools in all, the limit.", field="tools")


def to_toolbox(tools: Sequence[object]) -> Toolbox:
    toolbox = Toolbox()
    for index, tool in enumerate(tools):
        if not toolbox.leave_out_if_hosted(tool, field := f"tools[{index}]"):
            toolbox.add(_to_tool(tool, index), field)
    return toolbox


def to_tools(tools: Sequence[object]) -> list[pb.Tool]:
    return to_toolbox(tools).tools


def to_tool_choice(choice: object) -> pb.ToolChoice | None:
    if choice in (None, "", {}):
        return None
    if isinstance(choice, str) and choice in MODES:
        return pb.ToolChoice(mode=MODES[choice])
    fields = choice if isinstance(choice, dict) else {"name": choice}
    function = fields.get("function")
    name = function.get("name") if isinstance(function, dict) else function or fields.get("name")
    if isinstance(function, dict) and fields.get("type") in (None, "function") and name:
        return pb.ToolChoice(name=NamedToolChoice.check(choice, at=("tool_choice",)).function.name)

    if fields.get("type") in ("allowed_tools", "custom"):
        message = f"tool_choice.type {fields['type']!r} is not supported. Send only the tools that may be called."
        raise BadRequest(message, field="tool_choice.type", code="unsupported_value")
    word = name or fields.get("type")
    mode = "required" if word == "any" else mistakes.meant(word, MODES)
    named = {"type": "function", "function": {"name": name if name and isinstance(name, str) else "NAME"}}
    problem = 'must be "auto", "none", "required" or a named function'
    raise mistakes.correction("tool_choice", problem, "tool_choice", mode or named)


def _to_tool(value: object, index: int) -> pb.Tool:
    field = f"tools[{index}]"
    if fault := _find_fault(value, field):
        raise mistakes.correction(*fault, field, {"type": "function", "function": intended_function(value)})
    function = Tool.check(value, at=("tools", index)).function
    parameters = json_text(function.parameters, field=f"{field}.function.parameters") if function.parameters else ""
    return pb.Tool(name=function.name, description=function.description, parameters=parameters, strict=function.strict)


def _find_fault(value: object, field: str) -> tuple[str, str] | None:
    """The path of a mistake in the tool's layout, and what is wrong there."""
    if not isinstance(value, dict):
        return field, f"must be an object, not {kind_of(value)}"
    tool = mistakes.given_keys(value, field)
    if tool.get("type", "function") != "function":
        return f"{field}.type", f'is {str(tool["type"])[:50]!r}, but only "function" tools are supported'
    if not isinstance(tool.get("function"), dict):
        return f"{field}.function", "must be an object that holds the name and the parameters"
    if key := mistakes.stray_key(tool, ("type", "function"), _TELLING_KEYS):
        return f"{field}.{key}", 'belongs inside "function"'
    function = mistakes.given_keys(tool["function"], f"{field}.function")
    # Beside real parameters, another schema is a harmless extra, such as that of the function's result.
    suspects = dict.fromkeys(function) if "parameters" in function else function
    if key := mistakes.stray_key(suspects, _FUNCTION_KEYS, _TELLING_KEYS):
        return f"{field}.function.{key}", "is misspelt or misplaced"
    if not isinstance(function.get("parameters", {}), dict):
        return f"{field}.function.parameters", f"must be a JSON Schema object, not {kind_of(function['parameters'])}"
    return None


def intended_function(value: object) -> dict[str, Any]:
    tool = mistakes.unquoted(value)
    if not isinstance(tool, dict):
        return {"name": "NAME", "parameters": mistakes.EXAMPLE_SCHEMA}
    loose = mistakes.given_keys(tool, "tools")
    for key, item in list(loose.items()):
        if mistakes.meant(key, ["function"]):
            del loose[key]
            loose |= mistakes.given_keys(item, "tools") if isinstance(item, dict) else {"name": item}

    function: dict[str, Any] = {"name": "NAME"}
    for key, item in loose.items():
        word = None if key in mistakes.SCHEMA_KEYWORDS else mistakes.meant(key, _TELLING_KEYS)
        if word in _PARAMETERS_KEYS or (key not in mistakes.SCHEMA_KEYWORDS and mistakes.looks_like_schema(item)):
            schema = mistakes.unquoted(item)
            function["parameters"] = schema if isinstance(schema, dict) else mistakes.EXAMPLE_SCHEMA
        elif word in _FUNCTION_KEYS:
            function[word] = item
    if keywords := {key: item for key, item in loose.items() if key in mistakes.SCHEMA_KEYWORDS}:
        function["parameters"] = {"type": "object", **function.get("parameters", {}), **keywords}
    return function


@dataclass(frozen=True)
class ToolLayout:
    type: str
    """That of a tool which the caller runs."""
    schema_key: str

    def check(self, value: object, index: int, *, field: str = "") -> None:
        """`field` is for a tool that is not an item of `tools`."""
        field = field or f"tools[{index}]"
        kind = value.get("type") if isinstance(value, dict) else None
        if kind not in (None, "function", self.type):
            message = f"{field}.type is {repr(kind)[:50]}, which is not supported. Send only functions that you run."
            raise BadRequest(message, field=f"{field}.type", code="unsupported_value")
        if fault := self._find_fault(value, field):
            function = intended_function(value)
            intended = {self.schema_key if key == "parameters" else key: item for key, item in function.items()}
            raise mistakes.correction(*fault, field, {"type": self.type, **intended})

    def translate(self, index: int, schema: dict[str, Any] | None, *, field: str = "", **fields: Any) -> pb.Tool:
        field = field or f"tools[{index}]"
        parameters = json_text(schema, field=f"{field}.{self.schema_key}") if schema else ""
        return pb.Tool(parameters=parameters, **fields)

    def _find_fault(self, value: object, field: str) -> tuple[str, str] | None:
        if not isinstance(value, dict):
            return field, f"must be an object, not {kind_of(value)}"
        tool = mistakes.given_keys(value, field)
        if key := mistakes.stray_key(tool, (*_OWN_KEYS, self.schema_key), _FLAT_TELLING_KEYS):
            return f"{field}.{key}", "is misspelt, or belongs to another API"
        if not isinstance(schema := tool.get(self.schema_key, {}), dict):
            return f"{field}.{self.schema_key}", f"must be a JSON Schema object, not {kind_of(schema)}"
        return None
