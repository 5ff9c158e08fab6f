"""Halves the time of Triton's interpreter, by sparing it two chores that change no result."""

import dataclasses
import inspect

import triton.language as tl
from triton.runtime import interpreter


def hasten():
    # It computes overflow checks for every sum, and looks at them only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It searches the whole language for builtins to replace, on each call of a device function.
    replace_builtins, witnesses = interpreter._patch_builtin, {}

    def unless_replaced(package, *rest):
        if package not in witnesses:
            witnesses[package] = inspect.getmembers(package, tl.core.is_builtin)[:1]
        if any(getattr(package, name) is original for name, original in witnesses[package]):
            replace_builtins(package, *rest)

    interpreter._patch_builtin = unless_replaced
