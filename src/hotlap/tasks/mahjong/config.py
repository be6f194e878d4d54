"""The `env.*` settings of mahjong."""

from typing import Literal

from hotlap.settings import File, NonNegative, Settings


class MahjongConfig(Settings):
    mode: Literal["single", "east", "half"] = "single"
    """One hand, or a whole game. Their caps are 500, 20,000 and 40,000 turns."""
    features: Literal["basic", "discard_history", "shanten"] = "shanten"
    """The planes that are observed. Each adds to the one before."""
    reward: Literal["score", "rank"] = "score"
    """The change in points over 10,000; or from +1 for first to -1 for last, at the game's end."""
    progress: NonNegative = 0.0
    """A reward for each step that a closed hand comes nearer to ready, and a cost for each step back."""
    logs: File | None = None
    """MJAI logs to replay, in place of new deals."""
