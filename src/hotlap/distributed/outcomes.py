"""Calls into the user's code in other processes, whose errors come back as values.

An error that was raised there would end the process, or leave the other learners waiting in a collective.
"""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

from hotlap.distributed.messages import Encoder, decode, encode
from hotlap.errors import HotlapError, RunError


def outcome_of(work: Callable[[], list[Any]], encoder: Encoder = encode) -> bytes:
    """Return the encoded answers of `work`, or its error. An answer that can't be encoded is an error too."""
    try:
        return bytes(encoder(work()))
    except HotlapError as error:
        return bytes(encode(error))
    except Exception:  # as text, since not every exception survives pickling
        return bytes(encode(RunError(f"The call of the environments failed. {traceback.format_exc().rstrip()}")))


def answers_in(outcomes: Iterable[bytes]) -> list[Any]:
    """Join the answers of several outcomes into one list, or raise the first error among them."""
    answers = []
    for outcome in map(decode, outcomes):
        if isinstance(outcome, HotlapError):
            raise outcome
        answers += outcome
    return answers
