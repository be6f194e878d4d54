import re
from pathlib import Path

import pytest

from hotlap import DQNConfig, ModelConfig, PPOConfig, SACConfig
from hotlap.nn.config import CNNConfig, ResNetConfig, SetsConfig
from hotlap.run.config import Imitation, RunConfig
from hotlap.tasks.driving import config as driving
from hotlap.tasks.locomotion.config import Commands, Randomization, RewardWeights, WalkConfig
from hotlap.tasks.mahjong.config import MahjongConfig

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["usage.md", "environments.md"])
def test_the_python_examples_run(page, tmp_path):
    for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(example, {"__name__": "__main__"})
    assert list(tmp_path.glob("runs/*/metrics.jsonl"))


@pytest.mark.parametrize(
    ("page", "configs"),
    [
        ("settings.md", [RunConfig, ModelConfig, CNNConfig, SetsConfig, ResNetConfig, PPOConfig]),
        ("imitation.md", [Imitation]),
        ("mahjong.md", [MahjongConfig]),
        ("driving.md", [driving.DriveConfig, driving.RewardWeights]),
        ("locomotion.md", [Commands, Randomization, RewardWeights, WalkConfig]),
        ("off-policy.md", [SACConfig, DQNConfig]),
    ],
)
def test_every_setting_is_documented(page, configs):
    words = set(re.findall(r"\w+", (DOCS / page).read_text(encoding="utf-8")))
    assert {name for config in configs for name in config.model_fields} - words <= {"name"}
