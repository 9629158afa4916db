"""Preparation has a limit on every text, and stops when its caller leaves."""

import threading

import pytest

from evenstream.errors import BadRequest, Cancelled
from evenstream_backend.cancellation import caller_left
from evenstream_backend.prompt.escaping import SpecialTokenEscaper
from evenstream_backend.prompt.template import ChatTemplate
from evenstream_backend.prompt.tokenizer import PromptTokenizer
from evenstream_backend.request import Chat, Message, Request, TextInput, Tool, ToolCall
from tests.support.scripted import ByteVocabulary, preparer

WORDS = ByteVocabulary(["<|im_start|>", "<|im_end|>"])
HELLO = (Message("user", "Hello"),)
CARRIERS = {
    "content": lambda text: Chat((Message("user", text),)),
    "part": lambda text: Chat((Message("user", parts=(text,)),)),
    "name": lambda text: Chat((Message("user", "Hi", name=text),)),
    "reasoning": lambda text: Chat((Message("assistant", "Hi", reasoning_content=text),)),
    "result id": lambda text: Chat((Message("tool", "Hi", tool_call_id=text),)),
    "call id": lambda text: Chat((Message("assistant", tool_calls=(ToolCall(text, "f", "{}"),)),)),
    "call name": lambda text: Chat((Message("assistant", tool_calls=(ToolCall("a", text, "{}"),)),)),
    "arguments": lambda text: Chat((Message("assistant", tool_calls=(ToolCall("a", "f", text),)),)),
    "tool name": lambda text: Chat(HELLO, (Tool(text),)),
    "description": lambda text: Chat(HELLO, (Tool("f", text),)),
    "parameters": lambda text: Chat(HELLO, (Tool("f", parameters=text),)),
    "grammar": lambda text: Chat(HELLO, (Tool("f", text_input=TextInput(lark=text)),)),
    "kwarg": lambda text: Chat(HELLO, template_kwargs={"a": [{"b": text}]}),
    "kwarg name": lambda text: Chat(HELLO, template_kwargs={text: 1}),
    "old turn": lambda text: Chat((Message("user", text), *HELLO), truncate_history=True),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_huge_text_in_any_field_is_refused_before_it_is_read(carrier, monkeypatch):
    prepare, chat = preparer(WORDS), CARRIERS[carrier]("<" * 5_000_000)
    monkeypatch.setattr(SpecialTokenEscaper, "text", lambda *_: pytest.fail("It was escaped."))

    for work in (lambda: prepare.prepare(Request(chat)), lambda: prepare.tokenize_chat(chat)):
        with pytest.raises(BadRequest, match=r"the limit is|maximum context") as refusal:
            work()
        assert refusal.value.field == ("chat_template_kwargs" if "kwarg" in carrier else "messages")


def test_a_count_may_be_over_the_context():
    assert len(preparer(WORDS, max_context=100).tokenize_chat(Chat((Message("user", "a b " * 100_000),)))) > 400_000


def test_escaping_cannot_multiply_a_text_without_bound():
    with pytest.raises(BadRequest, match="control tokens more than"):
        preparer(WORDS).tokenize_chat(Chat((Message("user", "<" * 1_000_000),)))


class LeavesSoon(threading.Event):
    """Only work that goes on checking sees it."""

    num_checks = 0

    def is_set(self):
        self.num_checks += 1
        return self.num_checks > 5


@pytest.mark.parametrize(
    "work",
    [
        lambda: SpecialTokenEscaper(WORDS.control_tokens).text("<a" * 1000),
        lambda: SpecialTokenEscaper(WORDS.control_tokens).value(["a"] * 1000),
        lambda: PromptTokenizer(WORDS).tokenize("word " * 100_000, parse_special=False),
        lambda: ChatTemplate("{% for a in b %}{{ a.c }}{% endfor %}", bos_token="", eos_token="").render(
            {"b": [{}] * 99}
        ),
    ],
    ids=["a text", "many texts", "tokenizing", "a template"],
)
def test_long_work_stops_when_the_caller_leaves(work):
    token = caller_left.set(LeavesSoon())
    try:
        with pytest.raises(Cancelled):
            work()
    finally:
        caller_left.reset(token)
