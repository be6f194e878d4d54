"""Add a term to PPO's loss, with a setting and a logged metric of its own.

Usage: python examples/own_loss.py [STEPS]
   or, in this folder: hotlap train gym:Pendulum-v1 algo=own_loss:GentlePPO algo.effort_coef=0.1
"""

import sys

import hotlap


class GentlePPO(hotlap.PPO):
    """Prefers small actions."""

    class Config(hotlap.PPOConfig):
        effort_coef: float = 0.01

    def loss(self, rows):
        loss, metrics = super().loss(rows)
        effort = rows.parameters.square().mean(-1)  # of the mean action: one number per row
        return loss + self.config.effort_coef * effort, metrics | {"effort": effort}


if __name__ == "__main__":
    history = []
    agent = hotlap.train(
        "gym:Pendulum-v1",
        algo={"name": GentlePPO, "effort_coef": 0.001, "gamma": 0.95},
        steps=int(sys.argv[1]) if sys.argv[1:] else 200_000,
        callback=history.append,
    )
    print("effort:", history[-1]["effort"])
    print(hotlap.evaluate(agent))
