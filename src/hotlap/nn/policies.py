"""Building the policy that a design asks for."""

from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.nn.config import Design, ModelConfig
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.policy import Policy
from hotlap.nn.q_policy import QPolicy
from hotlap.nn.soft_policy import SoftPolicy

KINDS: dict[str, type[Policy]] = {"value": Policy, "soft": SoftPolicy, "q": QPolicy}


def build_policy(
    spec: Spec, config: ModelConfig, design: Design, seed: int, encoder: EncoderSource | None = None
) -> Policy:
    if design.kind != "value" and config.memory != "none":
        raise ConfigError("model.memory needs algo=ppo, as replay keeps no sequences.")
    if design.kind == "q":
        if config.critic_hidden is not None or config.critic_groups not in (None, config.actor_groups):
            raise ConfigError("DQN has one network, so model.critic_groups and model.critic_hidden don't apply.")
        config = config.model_copy(update={"shared": True})
    return KINDS[design.kind].seeded(spec, config, seed, encoder, design)
