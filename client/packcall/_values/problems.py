"""What is wrong with a value, and where in it. The path is gathered only as a failure unwinds."""

from __future__ import annotations

import json
import reprlib
from typing import Any

from packcall._errors import PackcallError, UnsupportedValue


class ValueProblem(Exception):
    """Raised deep in a value. Each container adds its step with `within`, and the top calls `at`."""

    def __init__(self, what: str, advice: str = "", error_class: type[PackcallError] = UnsupportedValue) -> None:
        super().__init__(what)
        self.what = what
        self.advice = advice
        self.error_class = error_class
        self.steps: list[Any] = []

    def within(self, step: object) -> ValueProblem:
        self.steps.append(step)
        return self

    def describe(self, root: str) -> str:
        path = root + "".join(f"[{_step_text(step)}]" for step in reversed(self.steps))
        return f"{self.what} at {path}" + (f"; {self.advice}" if self.advice else "")

    def at(self, root: str) -> PackcallError:
        return self.error_class(self.describe(root))


def contains_itself(container: object) -> ValueProblem:
    return ValueProblem(f"cannot send {type_name(container)} that contains itself", "break the cycle")


def type_name(value: object) -> str:
    cls = type(value)
    return cls.__qualname__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__qualname__}"


def quoted(text: str) -> str:
    """Show a peer's text in a message: short, on one line, and plainly text."""
    return json.dumps(text if len(text) <= 80 else text[:77] + "...", ensure_ascii=not text.isprintable())


def _step_text(step: object) -> str:
    try:
        return quoted(step) if isinstance(step, str) else reprlib.repr(step)
    except ValueError:  # An int of more digits than Python prints.
        return "..."
