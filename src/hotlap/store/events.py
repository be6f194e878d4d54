"""The files that TensorBoard reads: a row of records, each an event with its length and their checksums.

TensorBoard's own writer frames them alike, but importing it loads every plug-in, at the start of every run.
"""

import struct
import time

from tensorboard.compat.proto.event_pb2 import Event

CASTAGNOLI, MASK_OFFSET = 0x82F63B78, 0xA282EAD8  # the polynomial of CRC-32C, and what the format adds to a checksum


def _remainder(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (CASTAGNOLI * (value & 1))
    return value


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def record(event: Event) -> bytes:
    """Stamp the event with the time, and return it as a record."""
    event.wall_time = time.time()
    content = event.SerializeToString()
    return _with_checksum(struct.pack("<Q", len(content))) + _with_checksum(content)


def _with_checksum(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + MASK_OFFSET) & 0xFFFFFFFF)
