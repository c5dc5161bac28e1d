"""A look through a tree before its body arrives: where its segments are, and whether it is past a limit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import attrgetter

from packcall._values import well_known
from packcall._values.columns.reader import spans_of_pieces
from packcall._values.decode import Span, ValueLimits, past_limit, span_of
from packcall._values.problems import ValueProblem
from packcall._values.scalars import SCALAR_KINDS
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

_VALUE = attrgetter("value")
_FEW_VALUES = 256
_MOST_QUICK_ITEMS = 1 << 15
_UNLIMITED = ValueLimits(1 << 62, 1 << 62, 1 << 62)


def find_segments(payload: Payload, limits: ValueLimits | None) -> tuple[list[Span], set[Span], bool]:
    """Return all of the segments, and those of them that will be `bytes`, and whether a value will be slow to build."""
    survey = _Survey(limits or _UNLIMITED)
    try:
        values = payload.values
        # Iterating over protobuf's own container ends in an exception, which is slow.
        survey.visit(values[:] if len(values) <= _FEW_VALUES else values, len(values), 0)
        if keywords := payload.keywords:
            survey.visit(map(_VALUE, keywords), len(keywords), 0)
    except ValueProblem as problem:
        raise problem.error_class(f"the arguments have {problem.what}") from None
    return survey.spans, survey.binary_spans, survey.is_slow


def _keys_and_values(entries: Iterable[pb.DictEntry]) -> Iterator[pb.Value]:
    """Without the usual keys, which need no look."""
    for entry in entries:
        if not entry.key.text:
            yield entry.key
        yield entry.value


class _Survey:
    def __init__(self, limits: ValueLimits) -> None:
        self.spans: list[Span] = []
        self.binary_spans: set[Span] = set()
        self.is_slow = False
        self._limits = limits
        self._values = 0

    def visit(self, messages: Iterable[pb.Value], count: int, depth: int) -> None:
        limits = self._limits
        self._values += count
        if depth > limits.max_depth:
            raise past_limit("nesting", "--max-depth", limits.max_depth)
        if self._values > limits.max_values:
            raise past_limit("values", "--max-values", limits.max_values)
        for message in messages:
            kind = message.WhichOneof("kind")
            if kind in SCALAR_KINDS:
                continue
            if kind == "tensor":
                tensor = message.tensor
                if limits is not _UNLIMITED and len(tensor.shape) > limits.max_rank:
                    raise past_limit(f"a tensor of rank {len(tensor.shape)}", "--max-rank", limits.max_rank)
                if tensor.HasField("segment"):
                    self.spans.append(span_of(tensor.segment))
            elif kind == "text_segment" or kind == "binary_segment":
                self.spans.append(span_of(getattr(message, kind)))
                if kind == "binary_segment":
                    self.binary_spans.add(self.spans[-1])
            elif kind == "list" or kind == "tuple":
                items = getattr(message, kind).items
                self.visit(items, len(items), depth + 1)
            elif kind == "column":
                self._visit_column(message.column, depth)
            elif kind == "dict":
                entries = message.dict.entries
                self.visit(_keys_and_values(entries), 2 * len(entries), depth + 1)
            elif kind == "extension":
                self.is_slow = self.is_slow or message.extension.name in well_known.SLOW_TO_BUILD
                self.visit((message.extension.value,), 0, depth + 1)

    def _visit_column(self, column: pb.Column, depth: int) -> None:
        """Its lengths may be in the body, so only the decoder can count all its values."""
        if pieces := column.pieces[:]:
            self.visit((), len(pieces), depth)
            self.spans += spans_of_pieces(column.data.segment, pieces)
        for tensor in (column.lengths,) if pieces else (column.data, column.lengths):
            if tensor.HasField("segment"):
                self.spans.append(span_of(tensor.segment))
                self.is_slow = self.is_slow or sum(tensor.shape) > _MOST_QUICK_ITEMS
        numbers = sum(column.data.shape) if column.kind == pb.COLUMN_KIND_NUMBERS else 0
        self.visit(column.values, len(column.values) + max(numbers, 0), depth)
        for inner in column.columns:
            self._visit_column(inner, depth + (column.kind != pb.COLUMN_KIND_MIXED))
