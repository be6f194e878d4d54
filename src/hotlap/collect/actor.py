"""The acting step, which every collector shares."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.precision import CastWeights
from hotlap.envs import guard
from hotlap.envs.protocol import Control, Observations
from hotlap.nn.encoders.cnn import CNN
from hotlap.nn.policy import Policy

FEWEST_CAST_ROWS = 32  # for autocast, which casts the weights at every step

Named = dict[str, Tensor]
BoundStep = Callable[[], tuple[Any, ...]]


class Actor:
    """Turns observations into actions in one compiled step, which also checks that all their numbers are finite."""

    def __init__(self, policy: Policy, accel: Accelerator) -> None:
        self._policy, self._accel = policy, accel
        self._act_step = accel.compile(self._act, "acting")
        self._casts: CastWeights | None = None

    def begin_rollout(self) -> None:
        """Cast the CNNs' large dense layers once for all steps. Whoever calls this does so before every rollout."""
        dense = [each.dense[0].get_parameter("weight") for each in self._policy.encoders if isinstance(each, CNN)]
        if dense and self._accel.bf16:
            self._casts = self._casts or CastWeights(dense)
            self._casts.refresh()

    def bind(self, obs: Observations, valid: Tensor, noise: Tensor, context: Named) -> BoundStep:
        """Prepare the step for inputs that stay in place, which makes each `act` on them cheaper."""
        return self._accel.compile.bind(self._act_step, obs, valid, noise, context)

    def act(
        self, obs: Observations, valid: Tensor, noise: Tensor, context: Named, step: int, bound: BoundStep | None = None
    ) -> tuple[Control, Tensor, Named]:
        """Return the control for the environment, the raw action, and what to record with it, each [slots, ...].

        `noise` [slots, width] is the randomness of sampling, `context` has any mask and recurrent state, and `step`
        numbers the step in the guard's message. `bound` is what `bind` returned for these very tensors. With it, the
        next call may overwrite the results.
        """
        control, action, extras, safe = self._act_step(obs, valid, noise, context) if bound is None else bound()
        if not safe.item():  # the step's only host read
            guard.explain(self.decide(obs, valid, noise, context)[-1], step)
        return control, action, extras

    def _act(self, obs: Observations, valid: Tensor, noise: Tensor, context: Named) -> tuple[Any, ...]:
        """Decide, and add the guard's one verdict on all of it. This is the function that is compiled."""
        *decision, fields = self.decide(obs, valid, noise, context)
        return *decision, guard.verdict(fields)

    def decide(
        self, obs: Observations, valid: Tensor, noise: Tensor, context: Named
    ) -> tuple[Control, Tensor, Named, Named]:
        """Normalise, run the policy, sample and scale. Return what `act` does, and the fields for the guard."""
        policy, groups = self._policy, self._policy.spec.observations
        # Pixels that are bytes can hold nothing harmful, and are slow to blank.
        pixels = [name for name in obs if groups[name].image and groups[name].dtype == "uint8"]
        obs = {name: values if name in pixels else guard.blank_invalid(values, valid) for name, values in obs.items()}
        parameters, extras = self.forward(obs, context)
        action = policy.head.sample(parameters, noise)
        control, fields = policy.head.control(parameters, action)
        if "log_prob" in policy.recorded:
            extras["log_prob"] = policy.head.log_prob(parameters, action)
        return control, action, extras, policy.input_fields(obs, context.get("mask"), valid) | fields

    def forward(self, obs: Observations, context: Named) -> tuple[Tensor, Named]:
        """Return the parameters of the action distribution, and any value and next recurrent state to record."""
        policy, extras, rows = self._policy, {}, len(next(iter(obs.values())))
        # A few rows don't repay casting the weights, but recorded probabilities must be those that learning computes.
        cast = policy.recorded or rows >= FEWEST_CAST_ROWS
        with self._accel.autocast() if cast else nullcontext(), self._casts if cast and self._casts else nullcontext():
            if "value" in policy.recorded:
                parameters, extras["value"], state = policy.forward_with_value(obs, **context)
            else:
                parameters, state = policy(obs, **context)
        return parameters, extras if state is None else extras | {"state": state}
