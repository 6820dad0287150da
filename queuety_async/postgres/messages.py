"""The form of the notifications that messages.sql sends."""

from __future__ import annotations

import msgspec


class Message(msgspec.Struct):
    """`clock` is the server's time as it was sent, in microseconds. `data` is JSON, whose form depends on the topic."""

    topic: str
    clock: int
    data: msgspec.Raw


read_message = msgspec.json.Decoder(Message).decode
