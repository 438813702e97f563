"""Messages as frames: a four-byte length, then MessagePack. No I/O happens here."""

import struct
from typing import Any, Union

import msgspec

from ebbtide.model.machine import ProtocolError
from ebbtide.model.messages import MAX_ACTOR_BYTES, Message, all_messages
from ebbtide.wire.huge_pages import allocate

# Above an actor's recipe, and the largest batch of inline payloads. Larger values travel in pieces.
MAX_FRAME_BYTES = MAX_ACTOR_BYTES + 1024 * 1024

_NOTHING = memoryview(b"")
_HEADER = struct.Struct("<I")
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(Union[tuple(all_messages())]).decode  # noqa: UP007
_pack_into, _unpack_from = _HEADER.pack_into, _HEADER.unpack_from


def frame(message: Message) -> bytearray:
    data = bytearray()
    _encode_into(message, data, 4)
    _pack_into(data, 0, len(data) - 4)
    return data


class Parser:
    """A `Piece` points into the bytes that were fed, so use it before reusing them."""

    def __init__(self) -> None:
        self._partial = _NOTHING  # Room for the frame that has begun, or else for its header.
        self._filled = 0

    def feed(self, data: memoryview) -> list[Any]:
        if self._filled:
            partial, filled = self._partial, self._filled
            count = min(len(data), len(partial) - filled)
            partial[filled : filled + count] = data[:count]
            self._filled += count
            if self._filled < len(partial):
                return []
            self._partial, self._filled = _NOTHING, 0
            return self.feed(partial) + self.feed(data[count:])
        messages = []
        start, end = 0, len(data)
        try:
            while start < end:
                body = start + 4
                stop = body + _unpack_from(data, start)[0] if body <= end else body
                if stop > end:
                    if stop - body > MAX_FRAME_BYTES:
                        raise ProtocolError(f"a frame of {stop - body} bytes is past the limit")
                    self._partial, self._filled = memoryview(allocate(stop - start)), end - start
                    self._partial[: self._filled] = data[start:]
                    break
                messages.append(_decode(data[body:stop]))
                start = stop
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed frame: {error}") from None
        return messages
