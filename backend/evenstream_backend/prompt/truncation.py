"""Shortens a prompt that is over the context, when its caller has asked for that."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from evenstream_backend.request import Message
from evenstream_backend.tokens import MediaSpan, Prompt, pack

Messages = tuple[Message, ...]


def answer_reserve(max_context: int, max_tokens: int | None) -> int:
    """The tokens that truncation keeps free. Agents ask for more than most contexts hold, so it has a ceiling."""
    return min(max_tokens or max_context, max(max_context // 8, 1))


def newest_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """Drops the fewest oldest turns that it must. A turn runs from a user's message up to the next one, so a call never
    loses its result. System messages and the last turn always stay, whether they fit or not."""
    if fits(messages):
        return messages
    starts = [index for index, message in enumerate(messages) if message.role == "user"] or [0]

    def since(start: int) -> Messages:
        return (*(message for message in messages[:start] if message.role == "system"), *messages[start:])

    return since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(since(start)))])


def last_tokens(prompt: Prompt, count: int, *, opening: Sequence[int]) -> Prompt:
    """At most `count` tokens: `opening`, which the prompt begins with, and then its end. No tile is cut in two."""
    if len(prompt) <= count:
        return prompt
    opening = opening[: count - 1]
    cut = len(prompt) - count + len(opening)
    cut = next((span.stop for span in prompt.spans if span.start < cut < span.stop), cut)
    spans = (MediaSpan(span.start - cut + len(opening), span.media) for span in prompt.spans if span.start >= cut)
    return Prompt(pack(opening) + prompt.tokens[cut:], tuple(spans))
