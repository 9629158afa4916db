"""Decides what a request's output may hold, for the parser and the constraint alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from evenstream.errors import BadRequest
from evenstream_backend.constraints.call_grammar import GAP, CallGrammar, call_grammar
from evenstream_backend.constraints.grammar import Grammar, GrammarCompiler, answer_rule
from evenstream_backend.constraints.output_constraint import Overruns, ReasoningRules, Rules
from evenstream_backend.constraints.tools import CheckedTool, check_tool
from evenstream_backend.output.formats import ReasoningFormat, ToolFormat
from evenstream_backend.output.parser import Layout
from evenstream_backend.prompt.chat import ChatRenderer
from evenstream_backend.request import Chat, Request, Tool, ToolMode
from evenstream_backend.vocabulary import Vocabulary

_MAX_CACHED_TOOL_SETS = 16


@dataclass(frozen=True)
class OutputPlan:
    layout: Layout
    rules: Rules | None = None
    """None when nothing limits the output."""
    unenforced: tuple[str, ...] = ()


class OutputPlanner:
    def __init__(self, vocabulary: Vocabulary, renderers: Sequence[ChatRenderer]) -> None:
        self._vocabulary = vocabulary
        self._compiler = GrammarCompiler(vocabulary)
        # An agent sends the same tools with every turn.
        self._call_grammar = lru_cache(_MAX_CACHED_TOOL_SETS)(self._build_call_grammar)
        markers = {renderer.habits.tool_format.trigger for renderer in renderers}
        markers |= {form.close for renderer in renderers if (form := renderer.habits.reasoning_format)}
        self._overruns = {marker: Overruns(marker, vocabulary.pieces) for marker in markers}

    def for_text(self, request: Request) -> OutputPlan:
        return self._bind(OutputPlan(Layout(stops=request.stops)), request, None)

    def for_chat(self, request: Request, chat: Chat, renderer: ChatRenderer, rendered: str) -> OutputPlan:
        form = renderer.habits.tool_format
        layout = Layout(stops=request.stops, drops_first_space=self._vocabulary.adds_space_prefix)
        plan = OutputPlan(layout)
        if reasoning := renderer.habits.reasoning_format:
            plan = self._with_reasoning(plan, reasoning, rendered, renderer.reasoning_budget(chat))
        calls = None
        if chat.tools and chat.tool_mode is not ToolMode.NONE:
            calls = self._call_grammar(form, chat.tools, chat.named_tool, chat.parallel_tool_calls)
            layout = replace(plan.layout, tools=form, signatures=calls.signatures)
            plan = OutputPlan(layout, plan.rules or Rules(), calls.unenforced)

        if calls and chat.tool_mode is ToolMode.REQUIRED:
            return self._with_answer(plan, "calls", calls.rules, field=calls.field)
        if calls and request.response_format is None:
            after_trigger = self._compile_calls(calls)
            rules = replace(plan.rules or Rules(), calls=after_trigger, trigger_overruns=self._overruns[form.trigger])
            return replace(plan, rules=rules)
        plan = self._bind(plan, request, calls)
        is_free = plan.rules is not None and plan.rules.answer is None
        return replace(plan, rules=None) if is_free and renderer.reasoning_budget(chat) is None else plan

    def _with_reasoning(self, plan: OutputPlan, form: ReasoningFormat, rendered: str, budget: int | None) -> OutputPlan:
        ending = rendered.rstrip()
        is_open, is_closed = ending.endswith(form.open), ending.endswith(form.answer_open or form.close)
        if ending.endswith(form.answer_open):
            form = replace(form, answer_open="")
        layout = replace(plan.layout, reasoning=form, starts_reasoning=is_open, may_reason=not (is_open or is_closed))
        closing_tokens = self._vocabulary.tokenize(form.close, parse_special=True)
        rules = ReasoningRules(budget, closing_tokens, self._overruns[form.close], sorted(self._vocabulary.end_ids))
        return OutputPlan(layout, Rules(reasoning=rules))

    def _bind(self, plan: OutputPlan, request: Request, calls: CallGrammar | None) -> OutputPlan:
        """Holds the answer to the request's response format. With tools, calls may stand in its place."""
        response_format = request.response_format
        if response_format is None:
            return plan
        answer = answer_rule(response_format)
        reasoning = plan.layout.reasoning
        lead_in = self._compiler.spell(reasoning.answer_open) if reasoning and reasoning.answer_open else ""
        rules = replace(plan.rules or Rules(), is_guarded=True, closes=response_format.close_on_overflow)
        return self._with_answer(
            OutputPlan(plan.layout, rules, plan.unenforced + answer.unenforced),
            f"{lead_in} answer | calls" if calls else f"{lead_in} answer",
            f"answer: {answer.expression}\n{calls.rules if calls else ''}",
            field=f"response_format.{response_format.kind}",
        )

    def _with_answer(self, plan: OutputPlan, choices: str, definitions: str, *, field: str) -> OutputPlan:
        layout, reasoning = plan.layout, plan.layout.reasoning
        # Models set their answer off from their reasoning with blank lines, which the parser drops.
        gap = GAP if reasoning and not reasoning.answer_open else ""

        def compiled(start: str) -> Grammar:
            return self._compiler.compile(f"start: {gap} ({start})\n{definitions}", field=field)

        opening = None
        if reasoning and layout.may_reason:
            opening = compiled(f"{choices} | {self._compiler.spell(reasoning.open)}")
        rules = replace(plan.rules or Rules(), opening=opening, answer=compiled(choices))
        return OutputPlan(replace(layout, is_bound=True, drops_first_space=False), rules, plan.unenforced)

    def _build_call_grammar(
        self, form: ToolFormat, tools: tuple[Tool, ...], named: str | None, parallel: bool
    ) -> CallGrammar:
        def build(checked: list[CheckedTool]) -> CallGrammar:
            calls = call_grammar(form, checked, self._compiler.spell, parallel=parallel and named is None)
            self._compile_calls(calls)
            return calls

        def enforceable(checked: list[CheckedTool]) -> list[CheckedTool]:
            """Finds the schemas that do not compile by halving, since each trial takes a while."""
            try:
                build(checked)
            except BadRequest as error:
                if len(checked) == 1:
                    return [checked[0].loosened(error)]
                middle = len(checked) // 2
                return enforceable(checked[:middle]) + enforceable(checked[middle:])
            return checked

        return build(enforceable([check_tool(tool, i) for i, tool in enumerate(tools) if named in (None, tool.name)]))

    def _compile_calls(self, calls: CallGrammar) -> Grammar:
        return self._compiler.compile(f"start: calls_after_trigger\n{calls.rules}", field=calls.field)
