"""Turns a request into what the engine runs: prompt tokens, and a constraint and a parser for each choice."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evenstream.errors import BadRequest
from evenstream_backend.constraints.output_constraint import OutputConstraint
from evenstream_backend.constraints.output_plan import OutputPlan, OutputPlanner
from evenstream_backend.engine.constraint import Constraint
from evenstream_backend.output.parser import OutputParser
from evenstream_backend.prompt.chat import ChatRenderer
from evenstream_backend.prompt.escaping import SEAL, SpecialTokenEscaper, turn_markers
from evenstream_backend.prompt.template import ChatTemplate
from evenstream_backend.prompt.tokenizer import PromptTokenizer
from evenstream_backend.request import Chat, Infill, Request, ToolMode
from evenstream_backend.vocabulary import Vocabulary

# Shorter prompts tokenize so quickly that a refusal can give their exact size.
_HUGE_PROMPT_CHARS = 2**18


@dataclass(frozen=True)
class Prepared:
    prompt_tokens: list[int]
    max_tokens: int
    capped: bool
    """Whether `max_tokens` is the server's cap on a response format."""
    _plan: OutputPlan
    _pieces: Sequence[bytes]
    _control_ids: frozenset[int]
    _seed: int

    @property
    def unenforced(self) -> tuple[str, ...]:
        return self._plan.unenforced

    def start(self, index: int) -> tuple[Constraint | None, OutputParser]:
        """The state of choice `index` before its first token."""
        plan = self._plan
        parser = OutputParser(self._pieces, self._control_ids, plan.layout, lambda call: self._call_id(index, call))
        return OutputConstraint(plan.rules, parser, self.max_tokens) if plan.rules else None, parser

    def _call_id(self, choice_index: int, call_index: int) -> str:
        """Not random, so that a resumed or repeated request gives the same bytes."""
        digest = hashlib.sha256(f"{self._seed} {choice_index} {call_index} ".encode())
        digest.update(array("i", self.prompt_tokens))
        return f"call_{digest.hexdigest()[:24]}"


class Preparer:
    """Safe to use from any thread. `tool_template` is for models that ship a second template for tools."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        template: str | None,
        tool_template: str | None,
        max_context: int,
        format_max_tokens: int,
    ) -> None:
        self._vocabulary = vocabulary
        self._max_context = max_context
        self._format_max_tokens = format_max_tokens
        self._control_ids = frozenset(vocabulary.control_tokens.values())
        self._tokenizer = PromptTokenizer(vocabulary)
        shield = SpecialTokenEscaper(turn_markers(vocabulary))
        bos, eos = (
            "" if token is None else vocabulary.pieces[token].decode(errors="replace")
            for token in (vocabulary.bos_id, vocabulary.eos_id)
        )
        self._renderers = [
            ChatRenderer(ChatTemplate(source, bos_token=bos, eos_token=eos), shield)
            for source in (template, tool_template)
            if source
        ]
        self._planner = OutputPlanner(vocabulary, self._renderers)
        self.tool_format = self._renderers[-1].habits.tool_format.name if self._renderers else ""

    def tokenize_text(self, text: str, *, parse_special: bool, add_bos: bool) -> list[int]:
        """Use this for a caller's text: some long texts crash the vocabulary's own `tokenize`."""
        tokens = self._tokenizer.tokenize(text, parse_special=parse_special)
        return self._tokenizer.with_one_bos(tokens) if add_bos else tokens

    def tokenize_chat(self, chat: Chat) -> list[int]:
        return self._tokenize_rendered(self._renderer(chat).render(chat))

    def prepare(self, request: Request) -> Prepared:
        prompt = request.prompt
        if isinstance(prompt, Chat):
            renderer = self._renderer(prompt)
            self._refuse_if_huge(list(_texts(prompt)), "messages")
            rendered = renderer.render(prompt)
            self._refuse_if_huge([rendered.replace(SEAL, "")], "messages")
            tokens = self._fitting(self._tokenize_rendered(rendered), "messages")
            plan = self._planner.for_chat(request, prompt, renderer, rendered)
        elif isinstance(prompt, Infill):
            tokens = self._fitting(self._tokenize_gap(prompt), "prompt")
            plan = self._planner.for_text(request)
        elif isinstance(prompt, str):
            self._refuse_if_huge([prompt], "prompt")
            tokens = self._fitting(self.tokenize_text(prompt, parse_special=True, add_bos=bool(prompt)), "prompt")
            plan = self._planner.for_text(request)
        else:
            tokens = self._fitting(list(prompt), "prompt_token_ids")
            plan = self._planner.for_text(request)

        room = self._max_context - len(tokens)
        capped = request.response_format is not None and request.max_tokens is None and self._format_max_tokens < room
        max_tokens = self._format_max_tokens if capped else min(request.max_tokens or room, room)
        return Prepared(
            tokens, max_tokens, capped, plan, self._vocabulary.pieces, self._control_ids, request.sampling.seed
        )

    def _renderer(self, chat: Chat) -> ChatRenderer:
        if not self._renderers:
            raise BadRequest(
                "This model has no chat template, so it cannot take messages. "
                "Send a raw prompt, or start the server with --chat-template.",
                field="messages",
                code="no_chat_template",
            )
        if not chat.messages:
            raise BadRequest("messages is empty. Send at least one message.", field="messages")
        has_tools = bool(chat.tools) and chat.tool_mode is not ToolMode.NONE
        return self._renderers[-1 if has_tools else 0]

    def _tokenize_rendered(self, rendered: str) -> list[int]:
        return self._tokenizer.with_one_bos(self._tokenizer.tokenize_rendered(rendered))

    def _tokenize_gap(self, gap: Infill) -> list[int]:
        if self._vocabulary.fim_ids is None:
            message = "suffix needs a model with fill-in-the-middle tokens, and this one has none. Leave it out."
            raise BadRequest(message, field="suffix", code="unsupported_parameter")
        self._refuse_if_huge([gap.prefix, gap.suffix], "prompt")
        before_prefix, before_suffix, before_middle = self._vocabulary.fim_ids
        prefix, suffix = (self._tokenizer.tokenize(text, parse_special=False) for text in (gap.prefix, gap.suffix))
        return self._tokenizer.with_one_bos([before_prefix, *prefix, before_suffix, *suffix, before_middle])

    def _fitting(self, tokens: list[int], field: str) -> list[int]:
        if not tokens:
            raise BadRequest(f"{field} is empty. Send at least one token.", field=field)
        if len(tokens) >= self._max_context:
            raise self._too_long(str(len(tokens)), field)
        return tokens

    def _refuse_if_huge(self, texts: list[str], field: str) -> None:
        if sum(map(len, texts)) > _HUGE_PROMPT_CHARS:
            fewest = self._tokenizer.fewest_tokens(texts, enough=self._max_context)
            if fewest >= self._max_context:
                raise self._too_long(f"at least {fewest}", field)

    def _too_long(self, num_tokens: str, field: str) -> BadRequest:
        return BadRequest(
            f"This model's maximum context length is {self._max_context} tokens. However, your {field} resulted in "
            f"{num_tokens} tokens, which leaves no room for an answer. Please reduce the length of the {field}, "
            "or start the server with a larger --max-context.",
            field=field,
            code="context_length_exceeded",
        )


def _texts(chat: Chat) -> Iterator[str]:
    """Texts that any template puts into the prompt."""
    for message in chat.messages:
        yield message.content
        yield from (call.arguments for call in message.tool_calls)
    if chat.tool_mode is not ToolMode.NONE:
        yield from (tool.description for tool in chat.tools)
