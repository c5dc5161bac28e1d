"""The bytes of the direct lane: its preface, the proof of its key, and its messages. See LaneOffer in the protos."""

from __future__ import annotations

import hmac
import struct
from collections.abc import Iterable

from packcall._errors import ProtocolError
from packcall._protocol.framing import MAX_FRAME_BYTES, Buffers, Framing
from packcall._protocol.sink import Sink
from packcall._version import PROTOCOL_VERSION

PREFACE = b"PACKLANE" + bytes([PROTOCOL_VERSION])
KEY_ID_BYTES = NONCE_BYTES = 16
FOR_CALLS, FOR_QUERIES = b"C", b"Q"
INTRODUCTION_BYTES = KEY_ID_BYTES + NONCE_BYTES + 1

_SIZES = struct.Struct("<II")
_PREFIX_BYTES = _SIZES.size
_SCRATCH_BYTES = 32 << 10
_MOST_KEPT_SCRATCH_BYTES = 512 << 10
# A smaller part of a body is cheaper to copy than to read, or to write, by itself.
_LEAST_LENT_BYTES, _LEAST_BORROWED_BYTES = 8 << 10, 2 << 10


def proofs(key: bytes, introduction: bytes, server_nonce: bytes) -> tuple[bytes, bytes]:
    """The server's and the client's. Their labels differ, so neither can be sent back as the other."""
    server, client = (
        hmac.digest(key, b"packcall lane " + role + introduction + server_nonce, "sha256")
        for role in (b"server", b"client")
    )
    return server, client


class LaneFraming(Framing):
    """Receive into `buffer`, say how much was `filled`, and take the connection's events before the next."""

    joins_first_chunk = True
    has_heartbeats = False

    def __init__(self) -> None:
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        # What has been received and not yet read is _scratch[_begin:_end].
        self._begin = self._end = 0
        self._data_left = 0
        self._is_data_checked = False
        self._lent_to: Sink | None = None
        self._is_ignoring = False

    def write(self, frame: bytes) -> Buffers:
        return [_SIZES.pack(len(frame), 0) + frame]

    def write_chunk(self, frame: bytes, begin: int, end: int, pieces: Iterable[memoryview]) -> Buffers:
        message: Buffers = [_SIZES.pack(len(frame), end - begin) + frame, *pieces]
        return message if end - begin >= len(message) * _LEAST_BORROWED_BYTES else [b"".join(message)]

    def buffer(self, sink: Sink | None) -> memoryview:
        """Where the next bytes belong: in the tensor itself, or in our own space."""
        if self._end:
            return self._scratch[self._end :]
        if self._data_left >= _LEAST_LENT_BYTES and sink is not None and len(room := sink.room()) >= _LEAST_LENT_BYTES:
            self._lent_to = sink
            return room[: self._data_left]
        self._lent_to = None
        return self._scratch

    def filled(self, size: int) -> None:
        if (sink := self._lent_to) is not None:
            self._lent_to = None
            sink.filled(size)
            self._data_left -= size
            self.is_drained = not self._data_left
        elif not self._is_ignoring:
            self._end += size
            self.is_drained = False

    def read(self, sink: Sink | None) -> bytes | bool | None:
        if self._data_left:
            return self._read_data(sink) or None
        if not self._end:
            return None
        begin = self._begin + _PREFIX_BYTES
        if begin > self._end:
            return self._wait_for(_PREFIX_BYTES)
        frame_size, data_size = _SIZES.unpack_from(self._scratch, self._begin)
        if not 0 < (frame_size or data_size) <= MAX_FRAME_BYTES or data_size > MAX_FRAME_BYTES:
            sizes = f"{frame_size} and {data_size} bytes"
            raise ProtocolError(f"a message of {sizes}; the most is {MAX_FRAME_BYTES} of each, and the least 1")
        if (end := begin + frame_size) > self._end:
            return self._wait_for(_PREFIX_BYTES + frame_size)
        frame = self._scratch[begin:end].tobytes()
        self._data_left, self._is_data_checked, self.brings_chunk = data_size, False, data_size > 0
        if end == self._end <= _MOST_KEPT_SCRATCH_BYTES:
            self._begin, self._end, self.is_drained = 0, 0, not data_size
        else:
            self._read_up_to(end)
        return frame or self.read(sink)

    def lone_frame(self) -> memoryview | None:
        """All that has come, if that is one frame. It stays unread, unless `drop_lone_frame` follows."""
        frame_size, data_size = _SIZES.unpack_from(self._scratch)
        is_lone = self._end == _PREFIX_BYTES + frame_size and not (data_size or self._begin or self._data_left)
        return self._scratch[_PREFIX_BYTES : self._end] if is_lone else None

    def drop_lone_frame(self) -> None:
        self._end, self.is_drained = 0, True

    def ignore_input(self) -> None:
        self._is_ignoring, self._lent_to = True, None
        self._begin = self._end = self._data_left = 0

    def _read_data(self, sink: Sink | None) -> bool:
        if sink is None:
            raise ProtocolError("a chunk that belongs to no body")
        if not self._is_data_checked:
            sink.check_next(self._data_left)
            self._is_data_checked = True
        size = min(self._data_left, self._end - self._begin)
        if size:
            sink.append(self._scratch[self._begin : self._begin + size])
            self._read_up_to(self._begin + size)
            self._data_left -= size
        return size > 0

    def _read_up_to(self, position: int) -> None:
        if position < self._end:
            self._begin = position
        else:
            self._begin = self._end = 0
            self.is_drained = not self._data_left
            if position > _MOST_KEPT_SCRATCH_BYTES:
                self._scratch = memoryview(bytearray(_SCRATCH_BYTES))

    def _wait_for(self, size: int) -> bytes | None:
        """Make room for a message of `size` bytes, whose start is here."""
        if self._begin + size > len(self._scratch):
            start = self._scratch[self._begin : self._end].tobytes()
            if size > len(self._scratch):
                self._scratch = memoryview(bytearray(size))
            self._scratch[: len(start)] = start
            self._begin, self._end = 0, len(start)
        return None
