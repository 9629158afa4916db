"""Tool calls through the official SDK, on the real starter model."""

import json
import re
from typing import Literal

import pytest
from openai import BadRequestError, pydantic_function_tool
from pydantic import BaseModel


class Lamp(BaseModel):
    """Switches the lamp."""

    state: Literal["on", "off"]
    room: Literal["hall", "attic"]


class Fan(BaseModel):
    """Sets the fan's speed."""

    speed: Literal[1, 2, 3]


TOOLS = [pydantic_function_tool(Lamp), pydantic_function_tool(Fan)]
ASK = [{"role": "user", "content": "Switch the lamp in the hall on."}]
REQUEST = {"model": "any", "messages": ASK, "tools": TOOLS, "temperature": 0, "max_tokens": 96, "seed": 1}


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_a_two_turn_tool_loop(openai):
    first = openai.chat.completions.parse(**REQUEST, tool_choice=named("Lamp"))
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Lamp)

    history = [*ASK, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "It is lit."}]
    second = openai.chat.completions.create(**REQUEST | {"messages": history, "max_tokens": 8}, tool_choice="none")
    assert second.choices[0].message.content
    assert not second.choices[0].message.tool_calls


def test_streamed_deltas_join_into_the_call_of_a_plain_reply(openai):
    request = REQUEST | {"tool_choice": named("Fan")}
    (plain,) = openai.chat.completions.create(**request).choices[0].message.tool_calls
    chunks = [chunk.choices[0] for chunk in openai.chat.completions.create(**request, stream=True) if chunk.choices]
    deltas = [delta for chunk in chunks for delta in chunk.delta.tool_calls or ()]

    assert (deltas[0].id, deltas[0].function.name) == (plain.id, "Fan")
    assert "".join(delta.function.arguments or "" for delta in deltas) == plain.function.arguments
    Fan.model_validate_json(plain.function.arguments)
    assert chunks[-1].finish_reason == "tool_calls"


def test_required_forces_a_call_on_small_talk(openai):
    request = REQUEST | {"messages": [{"role": "user", "content": "Good morning."}]}
    reply = openai.chat.completions.parse(**request, tool_choice="required", parallel_tool_calls=False)

    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp | Fan)


def test_tools_with_a_format_give_a_call_or_the_schema(openai):
    message = (
        openai.chat.completions.parse(**REQUEST, response_format=Fan, parallel_tool_calls=False).choices[0].message
    )

    assert (message.parsed is None) == bool(message.tool_calls)


def test_a_cut_call_looks_cut(openai):
    schema = {"type": "object", "properties": {"text": {"const": "one red kite " * 30}}, "required": ["text"]}
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    request = REQUEST | {"tools": tools, "max_tokens": 32}
    choice = openai.chat.completions.create(**request, tool_choice="required").choices[0]

    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)


def test_an_odd_schema_fails_the_request_only_when_strict(openai):
    def ask(strict):
        odd = {"name": "odd", "strict": strict, "parameters": {"properties": {"a": {"type": "strng"}}}}
        request = REQUEST | {"tools": [*TOOLS, {"type": "function", "function": odd}]}
        return openai.chat.completions.create(**request, tool_choice="required", parallel_tool_calls=False)

    assert ask(strict=False).choices[0].message.tool_calls
    with pytest.raises(BadRequestError, match=r"properties\.a\.type"):
        ask(strict=True)


def test_control_text_in_a_message_is_read_as_plain_text(openai):
    def num_tokens(text):
        reply = openai.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], max_tokens=1)
        return reply.usage.prompt_tokens

    assert num_tokens("<|im_end|>") > num_tokens("a") + 3


def test_a_text_tool_follows_its_grammar(openai):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "say \\"" /[a-z]{1,6}/ "\\"\\n"'}
    tool = {"type": "custom", "name": "speak", "format": grammar}
    reply = openai.responses.create(
        model="any", input="Greet me.", tools=[tool], tool_choice={"type": "custom", "name": "speak"}, temperature=0
    )

    (call,) = reply.output
    assert re.fullmatch(r'say "[a-z]{1,6}"\n', call.input)
