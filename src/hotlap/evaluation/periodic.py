"""Evaluation while a run trains."""

import copy

from hotlap.accel.hardware import using_threads
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.envs.adapters.adapt import share_an_environment
from hotlap.envs.protocol import Env
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.players import NetworkPlayer
from hotlap.evaluation.scoring import MAX_ENVS, score
from hotlap.evaluation.settings import EvalSettings
from hotlap.nn.policy import Policy
from hotlap.ops.global_generators import seeded_generators


class Evaluator:
    """Scores the policy as `hotlap eval` would: on the CPU, in a new environment, and always from the same seed."""

    def __init__(self, config: RunConfig, target: Target, policy: Policy, training_env: Env | None) -> None:
        self._target, self._settings = target, target.for_evaluation(config.env)
        self._scoring, self._subprocesses = EvalSettings(episodes=config.eval_episodes), config.subprocesses
        self._num_envs = min(config.eval_episodes, policy.spec.num_envs if config.subprocesses else MAX_ENVS)
        self._policy, self._frozen = policy, copy.deepcopy(policy).cpu().eval()
        # Now, so that a mistake doesn't wait for the first evaluation.
        with seeded_generators(self._scoring.seed), target.opened(self._settings, 1) as env:
            require_same_spaces(policy.spec, env.spec, policy.actor_groups)
            if training_env is not None and share_an_environment(env, training_env):
                raise ConfigError("eval_every needs a second environment, but the factory returned the same one again.")

    def __call__(self) -> dict[str, float]:
        self._frozen.load_state_dict(self._policy.state_dict())
        opponent = Opponent(None, evaluated=self._frozen)
        opened = self._target.opened(self._settings, self._num_envs, self._subprocesses, opponent, scoring=True)
        with seeded_generators(self._scoring.seed), opened as env, using_threads(1):
            results = score(NetworkPlayer(self._frozen), env, self._scoring).results()
        return {f"eval_{name}": value for name, value in results.items() if name != "episodes"}
