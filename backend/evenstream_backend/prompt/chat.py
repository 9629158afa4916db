"""A conversation becomes the text of a prompt."""

import json
from typing import Any

from evenstream.errors import BadRequest
from evenstream.limits import MAX_JSON_DEPTH
from evenstream_backend.prompt.capabilities import find_capabilities, render
from evenstream_backend.prompt.conversation import is_shallow, to_turns
from evenstream_backend.prompt.escaping import SEAL, SpecialTokenEscaper
from evenstream_backend.prompt.template import ChatTemplate
from evenstream_backend.request import Chat, Tool, ToolMode

_RESERVED = ("messages", "tools", "bos_token", "eos_token", "raise_exception", "strftime_now", "range", "namespace")
_SWITCHES = ("enable_thinking", "thinking")
"""The names under which templates take "reason or not"."""
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high"}
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}


class ChatRenderer:
    def __init__(self, template: ChatTemplate, shield: SpecialTokenEscaper) -> None:
        self._template = template
        self._shield = shield
        self.habits = find_capabilities(template)

    def render(self, chat: Chat) -> str:
        """The caller's control-token text is still sealed in the result."""
        try:
            return self._render(chat)
        except BadRequest as error:
            raise BadRequest(error.message.replace(SEAL, ""), field=error.field, code=error.code) from error

    def reasoning_budget(self, chat: Chat) -> int | None:
        """An effort is a budget, unless the model was trained to read it."""
        if chat.reasoning_budget is not None:
            return chat.reasoning_budget
        if chat.reasoning_effort == "none":
            return 0
        return None if self.habits.effort else _EFFORT_BUDGETS.get(chat.reasoning_effort or "")

    def _render(self, chat: Chat) -> str:
        variables = self._variables(chat)
        tools = self._tools(chat) if chat.tool_mode is not ToolMode.NONE else []
        if tools and self.habits.tools:
            try:
                return render(self._template, to_turns(chat.messages, self.habits, self._shield), tools, **variables)
            except BadRequest:
                # Templates that walk a schema fail on shapes that they do not expect. We can still list the tools.
                pass
        instructions = self._instructions(tools) if tools else ""
        turns = to_turns(chat.messages, self.habits, self._shield, instructions=instructions)
        return render(self._template, turns, self.habits.no_tools, **variables)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        for name in _RESERVED:
            if name in chat.template_kwargs:
                field = f"chat_template_kwargs.{name}"
                raise BadRequest(f"{field} is set by the server and cannot be overridden. Remove it.", field=field)
        variables: dict[str, Any] = {}
        if chat.reasoning_effort or chat.reasoning_budget is not None:
            variables |= dict.fromkeys(_SWITCHES, self.reasoning_budget(chat) != 0)
        if chat.reasoning_effort and self.habits.effort:
            variables["reasoning_effort"] = _TEMPLATE_EFFORTS.get(chat.reasoning_effort, chat.reasoning_effort)
        return variables | {name: self._shield.value(value) for name, value in chat.template_kwargs.items()}

    def _tools(self, chat: Chat) -> list[dict[str, Any]]:
        return [
            {
                "type": "function",
                "function": {
                    "name": self._shield.name(tool.name),
                    "description": self._shield.text(tool.description),
                    "parameters": self._shield.value(declared_parameters(tool, index)),
                },
            }
            for index, tool in enumerate(chat.tools)
        ]

    def _instructions(self, tools: list[dict[str, Any]]) -> str:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.habits.tool_format.write([("NAME", {"KEY": "VALUE"})])
        return f"You can call these functions:\n{listing}\nTo call one, write:\n{example}"


def declared_parameters(tool: Tool, index: int) -> dict[str, Any]:
    """The caller's schema. An empty one means no arguments."""
    field = f"tools[{index}].parameters"
    try:
        schema = json.loads(tool.parameters.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"{field} is not valid JSON: {error}", field=field) from error
    if not isinstance(schema, dict):
        raise BadRequest(f'{field} must be a JSON Schema such as {{"type": "object"}}.', field=field)
    if not is_shallow(schema):
        raise BadRequest(f"{field} is nested more than {MAX_JSON_DEPTH} levels deep.", field=field)
    return schema or {"type": "object", "properties": {}}
