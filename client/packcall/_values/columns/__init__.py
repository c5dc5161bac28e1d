"""Long lists and wide dicts as value.proto's Column, written and read with no Python step for most items."""

# From this mean length, texts are encoded and decoded one by one: in one text, a wide character widens all the rest.
LONG_TEXT = 64
