"""One process of Rejax in races.py, given the race and the seed. It trains on gymnax's Pendulum, written in JAX."""

import sys

import jax
import numpy as np
import optax
import rejax
from race_rules import HIDDEN, PPO, RACES, SAC, finish

race, seed = sys.argv[1], int(sys.argv[2])
rules = RACES[race]
shared = {"env": "Pendulum-v1", "total_timesteps": rules.steps, "gamma": rules.gamma}
shared |= {"eval_freq": rules.steps, "skip_initial_evaluation": True}
if race == "sac":
    # Its first temperature is always 1.
    algo = rejax.SAC.create(
        hidden_layer_sizes=HIDDEN,
        agent_kwargs={"activation": "relu"},
        buffer_size=SAC.steps,
        fill_buffer=SAC.warmup_steps,
        batch_size=SAC.batch_size,
        learning_rate=SAC.lr,
        polyak=1 - SAC.tau,
        **shared,
    )
else:
    # Its first spread is always a torque of 1. It also always clips changes of the value, so rewards must be scaled.
    algo = rejax.PPO.create(
        agent_kwargs={"hidden_layer_sizes": HIDDEN, "activation": "relu"},
        num_envs=PPO.envs,
        num_steps=PPO.horizon,
        num_epochs=PPO.epochs,
        num_minibatches=PPO.minibatches,
        learning_rate=optax.linear_schedule(PPO.lr, 0, PPO.updates),
        gae_lambda=PPO.gae_lambda,
        clip_eps=PPO.clip,
        ent_coef=PPO.entropy_coef,
        normalize_rewards=True,
        **shared,
    )
algo = algo.replace(eval_callback=lambda *_: None)
# The whole run is one program. The seed is its argument, so that every seed finds it in the cache.
state, _ = jax.block_until_ready(jax.jit(lambda seed: algo.train(jax.random.PRNGKey(seed)))(seed))


@jax.jit
def torque(obs):
    """Rejax's own `act` draws its action, where the other entrants are scored on their means."""
    mean = algo.actor.apply(state.actor_ts.params, obs, method="_action_dist").loc
    return 2 * jax.numpy.tanh(mean) if race == "sac" else mean


finish(lambda obs: np.asarray(torque(obs)), int(state.global_step), int(state.actor_ts.step))
