"""Long lists and wide dicts as value.proto's Column, written and read with no Python step for most items."""
