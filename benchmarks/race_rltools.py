"""One process of RLtools in races.py, given the race and the seed."""

import itertools
import sys

import gymnasium
import rltools
from gymnasium.envs.classic_control import PendulumEnv
from race_rules import HIDDEN, PPO, SAC, finish

race, seed = sys.argv[1], int(sys.argv[2])
env_seeds = itertools.count(1000 * seed)


class Pendulum(PendulumEnv):
    """RLtools needs actions within ±1, and ends episodes itself. This costs less than Gymnasium's wrappers would."""

    spec = gymnasium.spec("Pendulum-v1")

    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        self.reset(seed=next(env_seeds))

    def step(self, action):
        return super().step(self.max_torque * action)


# RLtools counts the output layer, and its activation is ReLU by default.
shared = {"ACTOR_HIDDEN_DIM": HIDDEN[0], "ACTOR_NUM_LAYERS": len(HIDDEN) + 1}
shared |= {"CRITIC_HIDDEN_DIM": HIDDEN[0], "CRITIC_NUM_LAYERS": len(HIDDEN) + 1}
shared |= {"enable_evaluation": False, "force_blas": True}
if race == "sac":
    rules, iterations = SAC, SAC.steps
    module = rltools.SAC(
        Pendulum,
        STEP_LIMIT=SAC.steps,
        N_WARMUP_STEPS=SAC.warmup_steps,
        ACTOR_BATCH_SIZE=SAC.batch_size,
        CRITIC_BATCH_SIZE=SAC.batch_size,
        OPTIMIZER_ALPHA=SAC.lr,
        GAMMA=SAC.gamma,
        CRITIC_POLYAK=1 - SAC.tau,
        ALPHA=SAC.initial_alpha,
        **shared,
    )
else:
    rules, iterations = PPO, PPO.iterations
    module = rltools.PPO(
        Pendulum,
        STEP_LIMIT=PPO.iterations,
        N_ENVIRONMENTS=PPO.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=PPO.horizon,
        N_EPOCHS=PPO.epochs,
        BATCH_SIZE=PPO.batch_size,
        OPTIMIZER_ALPHA=PPO.lr,
        GAMMA=PPO.gamma,
        LAMBDA=PPO.gae_lambda,
        EPSILON_CLIP=PPO.clip,
        ACTION_ENTROPY_COEFFICIENT=PPO.entropy_coef,
        INITIAL_ACTION_STD=PPO.initial_std,
        **shared,
    )
state = module.State(seed)
for _ in range(iterations):  # Its PPO would take one iteration too many before it said that it had finished.
    state.step()
# It has no counters to read, so the work that it reports is what its source does with these settings.
finish(lambda obs: [2 * state.action(row) for row in obs], rules.steps, rules.updates)
