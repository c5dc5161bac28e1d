"""Showing text that someone else chose."""

from __future__ import annotations


def printable(text: str) -> str:
    """Escape whatever could end a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
