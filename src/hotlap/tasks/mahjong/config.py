"""The `env.*` settings of mahjong."""

from pathlib import Path
from typing import Literal

from hotlap.settings import File, NonNegative, Settings
from hotlap.tasks.mahjong.files import few_log_files


class MahjongConfig(Settings):
    """The `env.*` settings of the mahjong recipes."""

    mode: Literal["single", "east", "half"] = "single"
    """An episode is one hand, one round or two rounds, of at most 500, 20,000 or 40,000 turns. A logged game keeps its
    own length."""
    features: Literal["basic", "discard_history", "shanten", "efficiency"] = "shanten"
    """The planes that a seat observes. Each choice adds to the one before."""
    reward: Literal["score", "rank", "expected_rank"] = "score"
    """`score` is the change in points over 10,000. `rank` goes from +1 for first to -1 for last, at the game's end.
    `expected_rank` pays the same, but hand by hand, as the change in what a predictor expects."""
    progress: NonNegative = 0.0
    """A reward for each step that a closed hand comes nearer to ready, and a cost for each step back."""
    logs: File | None = None
    """MJAI logs to replay, in place of new deals."""

    def input_files(self) -> dict[str, list[Path]]:
        """Map each key that names a file or a folder to the files that are read through it, in order.

        Only a few logs are listed, as they can all be checked at the start. More are hashed as each is first read.
        """
        return {} if self.logs is None else {"logs": few_log_files(Path(self.logs))}
