"""PPO with a network that predicts the reward. Usage: python examples/auxiliary_network.py [STEPS]"""

import sys

import torch
from torch import nn

import hotlap


class PredictingPPO(hotlap.PPO):
    """The new network is trained, compiled and checkpointed because it is an attribute. It is not exported."""

    class Config(hotlap.PPOConfig):
        prediction_coef: float = 0.5

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        inputs = policy.critic_width + policy.head.width
        self.predictor = nn.Sequential(nn.Linear(inputs, 64), nn.ELU(), nn.Linear(64, 1))

    def estimate(self, outcomes):
        return super().estimate(outcomes) | {"reward": outcomes.reward}

    def loss(self, rows):
        loss, metrics = super().loss(rows)
        # With an encoder, such as a CNN, the prediction's gradient shapes the features that the policy reads.
        inputs = torch.cat([self.policy.critic_features(rows.obs), rows.action], -1)
        error = (self.predictor(inputs).squeeze(-1) - rows.columns["reward"]).square()
        return loss + self.config.prediction_coef * error, metrics | {"prediction_error": error}


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 200_000
    agent = hotlap.train("gym:Pendulum-v1", algo={"name": PredictingPPO, "gamma": 0.95}, steps=steps)
    print(hotlap.evaluate(agent))
