"""Options of OpenAI, llama.cpp and vLLM that would change the answer, and that this server cannot honour.

Ignoring one would give a wrong answer in silence, so it is refused. Wrappers often send every option
they know at its neutral value. That is accepted, like any other key without effect, and named in a header.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from evenstream.errors import BadRequest


class Option(NamedTuple):
    neutral: tuple[Any, ...] = ()
    instead: str = ""


_OFF = Option((0,))  # False equals 0.
_FALSE = Option((False,))
_ONE = Option((1,))
_EMPTY = Option(("", [], {}))
_THINKING = Option(({},), "Use reasoning_effort, reasoning_budget or chat_template_kwargs.")
_CHAT_ONLY = "Use /v1/chat/completions."
_COMPLETIONS_ONLY = "/v1/completions has it."
_TEXT_ONLY = "This server writes only text, and reads images as parts of a message."

EVERYWHERE = {
    "audio": Option(({},), _TEXT_ONLY),
    "modalities": Option((["text"], []), _TEXT_ONLY),
    "images": Option(([],), _TEXT_ONLY),
    "image_data": Option(([],), _TEXT_ONLY),
    "functions": Option(([],), 'Send each as a tool: "tools": [{"type": "function", "function": {...}}].'),
    "function_call": Option(("none", "auto"), "Use tool_choice."),
    "web_search_options": Option(),
    "moderation": _EMPTY,
    "best_of": Option((1,), "Use n."),
    "echo": Option((False,), _COMPLETIONS_ONLY),
    "suffix": Option(("",), _COMPLETIONS_ONLY),
    "reasoning": _THINKING,
    "thinking": _THINKING,
    "think": _THINKING,
    "enable_thinking": _THINKING,
    "extra_body": Option(({},), "It is an argument of the SDKs; in JSON, its keys belong at the top level."),
    # llama.cpp and its wrappers.
    "typical_p": _ONE,
    "tfs_z": _ONE,
    "top_a": _OFF,
    "top_n_sigma": Option((-1, 0)),
    "mirostat": _OFF,
    "mirostat_mode": _OFF,
    "dynatemp_range": _OFF,
    "dry_multiplier": _OFF,
    "xtc_probability": _OFF,
    "logit_bias_type": Option(("input_ids",)),
    "grammar_string": Option(("",), "Use grammar."),
    "grammar_lazy": _FALSE,
    "lora": _EMPTY,
    # vLLM.
    "min_tokens": Option((0,), "ignore_eos with max_tokens gives an exact length."),
    "use_beam_search": _FALSE,
    "length_penalty": _ONE,
    "stop_token_ids": Option(([],), "Use stop."),
    "include_stop_str_in_output": _FALSE,
    "bad_words": Option(([],), "Use logit_bias."),
    "allowed_token_ids": _EMPTY,
    "prompt_logprobs": Option((), "On /v1/completions, use echo with logprobs."),
    "truncate_prompt_tokens": Option((), _CHAT_ONLY),
    "add_generation_prompt": Option((True,), "continue_final_message goes on with an assistant's turn."),
    "continue_final_message": Option((False,), _CHAT_ONLY),
    "chat_template": Option(("",), "Start the server with --chat-template."),
    "documents": _EMPTY,
    "guided_whitespace_pattern": _EMPTY,
    "structural_tag": _EMPTY,
}

IN_COMPLETIONS = EVERYWHERE | {
    "messages": Option(([],), _CHAT_ONLY),
    "tools": Option(([],), _CHAT_ONLY),
    "tool_choice": Option(("none", "auto"), _CHAT_ONLY),
    "top_logprobs": Option((0,), "Here logprobs is the number of likeliest tokens."),
}

ROUTES = {
    "/v1/completion": "Use /v1/completions.",
    "/v1/infill": "Use /v1/completions with suffix.",
    "/v1/apply-template": "Send the messages to /tokenize, and its tokens to /detokenize.",
    "/v1/embed": "Use /v1/embeddings.",
    "/v1/embedding": "Use /v1/embeddings.",
    "/v1/reranking": "Use /v1/rerank.",
    "/v1/props": "Use /v1/models and /status.",
    "/v1/slots": "Use /status.",
    "/v1/lora-adapters": "Each adapter is a model in /v1/models.",
}
"""Routes of llama-server and TEI, as the router sees them, and what takes their place."""


def refuse_unsupported(extras: Mapping[str, Any], options: Mapping[str, Option]) -> None:
    for name in sorted(extras.keys() & options.keys()):
        neutral, instead = options[name]
        if extras[name] not in neutral:
            way_out = f"Leave it out, or send {json.dumps(neutral[0])}." if neutral else "Leave it out."
            message = f"{name} is not supported. {way_out} {instead}".rstrip()
            raise BadRequest(message, field=name, code="unsupported_parameter")


def ignored_keys(body: BaseModel, *, but: Collection[str] = ()) -> list[str]:
    """The unknown keys of a request and of its objects of options."""
    keys = [key for key in body.model_extra or () if key not in but]
    for name in type(body).model_fields:
        if isinstance(options := getattr(body, name), BaseModel):
            keys += (f"{name}.{key}" for key in options.model_extra or ())
    return keys
