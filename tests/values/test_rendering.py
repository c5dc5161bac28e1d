"""How `packcall call` shows everyday values to people."""

from datetime import date
from decimal import Decimal

import pytest

from packcall_server._cli.rendering import for_people


def test_small_values_are_shown_in_line():
    assert for_people([date(2026, 1, 2), Decimal("1.10"), {"b", "a"}]) == '[2026-01-02, 1.10, {"a", "b"}]'
    assert for_people(-(10**5000)) == "-1" + "0" * 5000


def test_a_frame_is_shown_in_rows_and_cannot_steer_the_terminal():
    frame = pytest.importorskip("pandas").DataFrame({"word": ["a", "\x1b[2J"]})
    assert [row.split() for row in for_people(frame).splitlines()] == [["word"], ["0", "a"], ["1", r"\x1b[2J"]]
    assert for_people({"rows": frame}) == '{"rows": DataFrame[2, 1]}'


def test_an_image_is_shown_by_its_size():
    assert for_people(pytest.importorskip("PIL.Image").new("L", (3, 2))) == "L image of 3x2"
