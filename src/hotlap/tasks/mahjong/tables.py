"""The environments of mahjong, whose tables share a predictor of ranks and any stream of logs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

from hotlap.envs.protocol import Step
from hotlap.envs.table import Table
from hotlap.envs.tables import Tables
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.logs.stream import Episode, LogStream
from hotlap.tasks.mahjong.ranks import RankPredictor
from hotlap.tasks.mahjong.recorded import RecordedTable
from hotlap.tasks.mahjong.table import MahjongTable


class MahjongTables(Tables):
    def __init__(self, config: MahjongConfig, tables: int, make_table: Any = MahjongTable) -> None:
        """`make_table` takes the settings and, by name, the `predictor`."""
        self.predictor = RankPredictor()
        make_table = partial(make_table, config, predictor=self.predictor)
        super().__init__([make_table() for _ in range(tables)], make_table)

    def state_dict(self) -> dict[str, Any]:
        return (super().state_dict() or {}) | {"predictor": [self.predictor.weights, self.predictor.games]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "predictor" in state:  # Formats 1 to 3 had none.
            self.predictor.weights, self.predictor.games = state["predictor"]
        super().load_state_dict(state)


class LogTables(MahjongTables):
    """Tables that replay the games of one stream of logs."""

    def __init__(self, config: MahjongConfig, tables: int) -> None:
        self._config, self._stream = config, LogStream(Path(str(config.logs)), config.mode)
        self._restored: list[Episode] = []  # These are the games that were under way, while a checkpoint loads.
        super().__init__(config, tables, partial(RecordedTable, draw=self._draw))

    def _draw(self, seed: int) -> Episode:
        return self._restored.pop(0) if self._restored else self._stream.draw(seed)

    def reset(self, seed: int) -> Step:
        self._stream.restart(seed)
        return super().reset(seed)

    def take_share(self, reader: int, readers: int, held_out: float) -> None:
        self._stream.take_share(reader, readers, held_out)

    def held_out_tables(self) -> Iterator[Table]:
        for episode in self._stream.held_out_episodes():
            table = RecordedTable(self._config, [episode].__getitem__)
            table.start(0)
            yield table

    def state_dict(self) -> dict[str, Any]:
        games = [self._stream.as_values(cast(RecordedTable, table).hands) for table in self.tables]
        logs = {"names": self._stream.names_checksum(), "stream": self._stream.state_dict(), "games": games}
        return super().state_dict() | {"logs": logs}

    def can_restore(self, state: dict[str, Any]) -> bool:
        return "logs" in state and state["logs"]["names"] == self._stream.names_checksum()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream.load_state_dict(state["logs"]["stream"])
        self._restored = list(map(self._stream.from_values, state["logs"]["games"]))
        super().load_state_dict(state)
