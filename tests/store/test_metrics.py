import json
import math

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hotlap.store.metrics import MetricsLog


def test_a_line_is_whole_exact_and_plain_ascii_before_the_log_is_closed(tmp_path):
    log = MetricsLog(tmp_path, 0)
    log.append(
        {"step": 2**40, "höhe\u2028": 0.1 + 0.2, "tiny": 1e-300, "whole": 2.0, "nan": math.nan, "inf": -math.inf}
    )
    line = json.loads((tmp_path / "metrics.jsonl").read_text("ascii"))
    log.close()
    assert line == {"step": 2**40, "höhe\u2028": 0.1 + 0.2, "tiny": 1e-300, "whole": 2, "nan": None, "inf": None}
    assert (type(line["step"]), type(line["whole"])) == (int, float)
    assert EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"] == ["höhe\u2028", "tiny", "whole"]
