"""The official SDK against the real model. Every reply is validated against the SDK's own types."""

import json
from typing import Literal

import pytest
from openai import BadRequestError, pydantic_function_tool
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field

QUESTION = {"model": "any", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
GREEDY = {**QUESTION, "temperature": 0, "max_tokens": 16}
SURE = {"max_tokens": 6}
"""Up to "Paris". What follows is close to a tie."""


class Lamp(BaseModel):
    state: Literal["on", "off"]
    level: int = Field(ge=1, le=3)


def validated(kind, reply):
    """The SDK builds its objects without checking them."""
    return kind.model_validate(reply.to_dict(), strict=True)


def chat(openai, **fields):
    return validated(ChatCompletion, openai.chat.completions.create(**GREEDY | fields))


def test_a_stream_says_what_the_plain_reply_says_and_finds_its_prompt_cached(openai):
    plain = chat(openai, **SURE)
    stream = openai.chat.completions.create(**GREEDY | SURE, stream=True, stream_options={"include_usage": True})
    *chunks, last = [validated(ChatCompletionChunk, chunk) for chunk in stream]

    assert "Paris" in plain.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    assert last.usage.total_tokens == plain.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > last.usage.prompt_tokens // 2


def test_the_reply_names_the_listed_model(openai):
    (model,) = [validated(Model, model) for model in openai.models.list()]
    assert chat(openai, max_tokens=1).model == openai.models.retrieve(model.id).id == model.id


def test_choices_logprobs_and_usage_agree(openai):
    reply = chat(openai, n=2, max_tokens=4, logprobs=True, top_logprobs=3, extra_body={"ignore_eos": True})

    assert reply.usage.completion_tokens == 8
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [(0, "length"), (1, "length")]
    for choice in reply.choices:
        assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
        assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3] * 4


def test_a_stop_text_is_not_sent(openai):
    choice = chat(openai, stop="Paris").choices[0]
    assert choice.finish_reason == "stop"
    assert choice.message.content == chat(openai).choices[0].message.content.partition("Paris")[0]


def test_parse_gives_the_pydantic_model(openai):
    reply = openai.chat.completions.parse(**GREEDY | {"max_tokens": 64}, response_format=Lamp)
    assert isinstance(reply.choices[0].message.parsed, Lamp)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "regex", "regex": "é(x|y)"}},
        {"response_format": {"type": "choices", "choices": ["éx", "éy"]}},
        {"response_format": {"type": "lark", "lark": 'start: "éx" | "éy"'}},
        {"grammar": 'root ::= "é" [xy]'},
    ],
)
def test_other_formats_bind_the_answer(openai, fields):
    assert chat(openai, extra_body=fields).choices[0].message.content in ("éx", "éy")


def test_a_two_turn_tool_loop_with_a_streamed_call(openai):
    request = GREEDY | {"tools": [pydantic_function_tool(Lamp)], "max_tokens": 64, "parallel_tool_calls": False}
    with openai.chat.completions.stream(**request, tool_choice="required") as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "Lamp")
    Lamp.model_validate_json(call.function.arguments)

    history = [*QUESTION["messages"], first.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    second = chat(
        openai,
        **request | {"messages": history, "tool_choice": "none", "max_tokens": 8},
        extra_body={"ignore_eos": True},
    ).choices[0]
    assert second.message.content
    assert second.message.tool_calls is None


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of the whole route.
def test_a_completion_reads_text_and_its_token_ids_alike(openai, server):
    text = "One, two, three, four,"
    tokens = server.http.post("/tokenize", json={"prompt": text, "add_special": True}).json()["tokens"]
    reply = openai.completions.create(model="any", prompt=[text, tokens], max_tokens=2, temperature=0, logprobs=1)

    choices = validated(Completion, reply).choices
    assert [choice.text for choice in choices] == [" five,", " five,"]
    assert choices[0].logprobs.text_offset == [len(text), len(text + " five")]
    assert reply.usage.prompt_tokens == 2 * len(tokens)


def test_tokenize_counts_a_conversation_as_a_chat_does(openai, server):
    tokens = server.http.post("/tokenize", json=QUESTION).json()
    assert tokens["count"] == chat(openai, max_tokens=1).usage.prompt_tokens
    assert "capital of France?" in server.http.post("/detokenize", json=tokens).json()["content"]


def test_what_llama_servers_clients_and_harnesses_ask_of_the_tokenizer(server):
    body = QUESTION | {"add_generation_prompt": False, "with_pieces": True}
    pieces = [token["piece"] for token in server.http.post("/tokenize", json=body).json()["tokens"]]
    assert pieces[-3:] == ["?", server.http.get("/tokenizer_info").json()["eos_token"], "\n"]


def test_a_misplaced_schema_is_refused_with_a_correction_that_works(openai):
    with pytest.raises(BadRequestError) as refusal:
        chat(
            openai,
            response_format={
                "type": "json_object",
                **{k: Lamp.model_json_schema()[k] for k in ("properties", "required")},
            },
        )
    corrected = json.loads(refusal.value.body["message"].partition(" as: ")[2])

    reply = chat(openai, response_format=corrected, max_tokens=64, extra_body={"json_overflow": "close"})
    Lamp.model_validate_json(reply.choices[0].message.content)
