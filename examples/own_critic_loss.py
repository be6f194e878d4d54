"""SAC with the Huber loss for its critics. Usage: python examples/own_critic_loss.py [STEPS]"""

import sys

import torch

import hotlap


class HuberSAC(hotlap.SAC):
    class Config(hotlap.SACConfig):
        huber_delta: float = 1.0

    def critic_error(self, outputs, target):
        """The twins' values are [2, n, 1]. Beyond `huber_delta`, an error costs only in proportion."""
        delta = self.config.huber_delta
        return torch.nn.functional.huber_loss(outputs, target.expand_as(outputs), reduction="none", delta=delta)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 20_000
    agent = hotlap.train("gym:Pendulum-v1", algo={"name": HuberSAC, "huber_delta": 2.0}, steps=steps)
    print(hotlap.evaluate(agent))
