"""Translates JavaScript's regular expressions, which JSON Schema uses, into the dialect of llguidance."""

import re
from dataclasses import dataclass, field

_ESCAPE = r"\\(?:u[dD][89abAB]\w\w\\u[dD]\w{3}|[pPux]\{[^}]{0,64}\}|u\w{4}|x\w\w|[cpP]\w|k<\w+>|.)"
_CLASS_PART = rf"{_ESCAPE}|\[:\w+:\]|[^\]\\]"
_QUANTIFIER = r"\{\d+(?:,\d*)?\}"
_CLASS = re.compile(rf"\[(?:{_CLASS_PART})*+\]", re.DOTALL)
# An unclosed class takes the rest of the pattern. Trying again at each bracket would take quadratic time.
_TOKEN = re.compile(rf"{_ESCAPE}|{_CLASS.pattern}?|\(\?<?[=!]|\(\?P?<\w+>|\(\?P=|{_QUANTIFIER}|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\[1-9]|\\k<\w+>|\(\?P=")
_WORD_BOUNDARIES = (r"\b", r"\B")
_ANY = r"[\s\S]"
_ESCAPES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\0": r"\x00",
    r"\b": r"\x08",
    r"\A": "^",
    r"\z": "$",
    r"\Z": "$",
}


@dataclass
class Translation:
    required: list[str] = field(default_factory=list)
    """A string must match all of these."""
    forbidden: list[str] = field(default_factory=list)
    """And none of these."""
    is_exact: bool = True
    """False when an assertion was left out, so that more strings match."""


def translate(pattern: str) -> Translation:
    """Syntax errors pass through, for llguidance to name."""
    tokens = _TOKEN.findall(pattern)
    if any(map(_BACKREFERENCE.fullmatch, tokens)):
        return Translation(is_exact=False)
    result = Translation()
    dot = "." if re.search(r"\(\?[a-z]*s", pattern) else r"[^\n\r\u2028\u2029]"
    kept: list[str] = []
    is_one_branch = _closing(tokens, 0, stop="|") == len(tokens)
    at = 0
    while at < len(tokens):
        token = tokens[at]
        if token in _LOOKAROUNDS:
            if (end := _closing(tokens, at + 1)) == len(tokens):
                return Translation(required=["("])
            body = tokens[at + 1 : end]
            is_plain = set(body).isdisjoint(_LOOKAROUNDS + _WORD_BOUNDARIES)
            if kept == ["^"] and is_one_branch and is_plain and "<" not in token:
                _add_lookahead(result, [_token(part, dot) for part in body], negative=token == "(?!")
            else:
                result.is_exact = False
            at = end
        elif token in _WORD_BOUNDARIES:
            result.is_exact = False
        else:
            kept.append(_token(token, dot))
        at += 1
    result.required.insert(0, "".join(kept))
    return result


def _closing(tokens: list[str], start: int, stop: str = ")") -> int:
    """Where `stop` first comes outside any group, or the end."""
    depth = 0
    for at in range(start, len(tokens)):
        if tokens[at] == stop and depth == 0:
            return at
        depth += tokens[at].startswith("(") - (tokens[at] == ")")
    return len(tokens)


def _add_lookahead(result: Translation, body: list[str], *, negative: bool) -> None:
    """At the start of a pattern, a lookahead is one more pattern for the same string."""
    body = body[1:] if body[:1] == ["^"] else body
    text = "".join(body)
    anchored = f"^(?:{text})" if _closing(body, 0, stop="|") < len(body) else f"^{text}"
    match body:
        case _ if not negative:
            result.required.append(anchored)
        case ["$"]:
            result.required.append(_ANY)
        case [one] if _is_one_character(one):
            result.required.append(f"^$|^[^{one}]")
        case [one, "*", "$"] if _is_one_character(one):
            result.required.append(f"[^{one}]")
        case _:
            result.forbidden.append(anchored)


def _is_one_character(token: str) -> bool:
    return token.startswith(("[", "\\")) or token.isalnum()


def _token(token: str, dot: str) -> str:
    if token == ".":
        return dot
    if token in ("{", "}", "]"):
        return _literal(token)
    if token.startswith("\\"):
        return _escape(token)
    if _CLASS.fullmatch(token):
        return _class(token)
    return "(" if token.startswith("(") and token.endswith(">") else token


def _class(token: str) -> str:
    if token in ("[]", "[^]"):
        return _ANY if token == "[^]" else r"[^\s\S]"
    opening = "[^" if token.startswith("[^") else "["
    parts = re.findall(_CLASS_PART, token[len(opening) : -1], re.DOTALL)
    members = []
    while parts:
        is_range = len(parts) > 2 and parts[1] == "-" and not _is_set(parts[0]) and not _is_set(parts[2])
        members.append("-".join(map(_class_member, parts[0:3:2])) if is_range else _class_member(parts[0]))
        del parts[: 3 if is_range else 1]
    return f"{opening}{''.join(members)}]"


def _is_set(part: str) -> bool:
    return bool(re.match(r"\\[dwspDWSP]|\[:", part))


def _class_member(part: str) -> str:
    return _escape(part) if part.startswith("\\") else _literal(part) if len(part) == 1 else part


def _escape(token: str) -> str:
    if token in _ESCAPES:
        return _ESCAPES[token]
    if re.fullmatch(r"(\\u[dD][0-9a-fA-F]{3}){2}", token):
        return _literal(bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be", errors="replace")[0])
    if re.fullmatch(r"\\c[a-zA-Z]", token):
        return _literal(chr(ord(token[2]) % 32))
    return _literal(token[1]) if len(token) == 2 and not token[1].isalnum() else token


def _literal(character: str) -> str:
    """Rust gives meanings of its own to `\\<`, `&&` and others, but never to a code point."""
    return character if character.isalnum() else rf"\x{{{ord(character):X}}}"
