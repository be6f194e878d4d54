"""The `env.*` settings of mahjong."""

from typing import Literal

from hotlap.settings import File, NonNegative, Settings


class MahjongConfig(Settings):
    mode: Literal["single", "east", "half"] = "single"
    features: Literal["basic", "discard_history", "shanten"] = "shanten"  # each adds to the one before
    reward: Literal["score", "rank"] = "score"
    progress: NonNegative = 0.0  # paid for each step that a closed hand comes nearer to winning
    logs: File | None = None  # MJAI logs to replay, in place of new deals
