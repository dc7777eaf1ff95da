"""Reads the text of a mapping."""

import difflib
import re
from typing import NoReturn, TypeAlias

from accel_emu.errors import MappingError
from accel_emu.layout.expression import Axis, Broadcast, Expression, Operation, pair

MAX_DEPTH = 32
MAX_LENGTH = 4096
MAX_SIZE = 2**62

Scope: TypeAlias = tuple[Axis, ...]  # in the order of declaration

_TOKEN = re.compile(r"[^\W\d]\w*|[0-9]+|#\s*\{\s*[0!*]\s*\}|\S")
_OPERATORS = {"/", "%", "=", "#", "#{0}", "#{!}"}
_CLOSERS = {"[": "]", "(": ")"}


def parse(text: str, scope: Scope) -> Expression:
    if len(text) > MAX_LENGTH:
        raise MappingError(f"the mapping has {len(text)} characters; the limit is {MAX_LENGTH}")
    parser = _Parser(text, scope)
    expression, _ = parser.terms(closer="", brackets=0)
    return expression


class _Parser:
    """Recursive descent. Each rule returns its expression and how deeply that nests."""

    def __init__(self, text: str, scope: Scope) -> None:
        self.text, self.scope = text, scope
        self.tokens = [
            (re.sub(r"\s|\{\s*\*\s*\}", "", match[0]), match.start())
            for match in _TOKEN.finditer(text)
        ] + [("", len(text))]
        self.next = 0

    @property
    def token(self) -> str:
        return self.tokens[self.next][0]

    def fail(self, problem: str) -> NoReturn:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "..."
        column = self.tokens[self.next][1] + 1
        raise MappingError(f"in mapping {shown!r}, column {column}: {problem}", column=column)

    def expected(self, what: str) -> NoReturn:
        self.fail(f"expected {what}, found {repr(self.token[:20]) if self.token else 'the end'}")

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(f"brackets and operators nest more than {MAX_DEPTH} deep")

    def terms(self, closer: str, brackets: int) -> tuple[Expression, int]:
        self.check_depth(brackets)
        terms = [self.term(brackets)]
        while self.token == ",":
            self.next += 1
            if self.token != closer:
                terms.append(self.term(brackets))
        if self.token != closer:
            self.expected(f"an operator, ',' or {repr(closer) if closer else 'the end'}")
        expression = pair(*(term for term, _ in terms))
        if expression.size > MAX_SIZE:
            self.fail("the mapping has more than 2**62 positions")
        return expression, max(depth for _, depth in terms)

    def term(self, brackets: int) -> tuple[Expression, int]:
        expression, depth = self.atom(brackets)
        while (operator := self.token) in _OPERATORS:
            depth += 1
            self.check_depth(depth)
            self.next += 1
            amount = self.number()
            self.check_amount(expression, operator, amount)
            expression = Operation(expression, operator, amount)
            self.next += 1
        return expression, depth

    def atom(self, brackets: int) -> tuple[Expression, int]:
        token, depth = self.token, 0
        expression: Expression
        if token in _CLOSERS:
            self.next += 1
            expression, depth = self.terms(_CLOSERS[token], brackets + 1)
        elif token.isidentifier():
            expression = self.axis(token)
        elif token.isdigit():
            expression = Broadcast(self.number())
        else:
            self.expected("an axis, a number or '['")
        self.next += 1
        return expression, depth

    def number(self) -> int:
        if not (self.token.isascii() and self.token.isdigit()):
            self.expected("a number")
        if not 1 <= int(self.token) <= MAX_SIZE:
            self.fail("a number must lie between 1 and 2**62")
        return int(self.token)

    def axis(self, name: str) -> Axis:
        found = [axis for axis in self.scope if axis.name == name]
        if len(found) > 1:
            sizes = " and ".join(map(str, sorted(axis.size for axis in found)))
            self.fail(f"axis {name} is declared with sizes {sizes}; rename one of them")
        if not found:
            known = sorted({axis.name for axis in self.scope})
            if not known:
                self.fail(f"unknown axis {name}; pass a mapping made by ae.axes({name}=...)")
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the axes are {', '.join(known)}"
            self.fail(f"unknown axis {name}; {hint}")
        return found[0]

    def check_amount(self, inner: Expression, operator: str, amount: int) -> None:
        size = inner.size
        if operator in ("/", "%") and size % amount:
            padded = Operation(inner, "#", size + -size % amount)
            self.fail(
                f"{amount} does not divide {size}, the size of `{inner}`; "
                f"pad it first: `{padded} {operator} {amount}`"
            )
        if operator == "=" and amount > size:
            self.fail(f"`=` only shrinks, and `{inner}` has size {size}; pad with `# {amount}`")
        if operator[0] == "#" and amount < size:
            self.fail(f"`#` only grows, and `{inner}` has size {size}; shrink with `= {amount}`")
