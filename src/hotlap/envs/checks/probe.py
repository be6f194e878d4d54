"""Steps an environment with random legal actions, and looks at all that it returns."""

import hashlib
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.adapters.base import Adapter
from hotlap.envs.checks.findings import Findings, time_limit
from hotlap.envs.checks.first_steps import FirstSteps, bounds_of
from hotlap.envs.guard import LIMIT
from hotlap.envs.masks import LATE_MASK
from hotlap.envs.protocol import Control, Env, Observations, Step
from hotlap.envs.spaces import observation_parts
from hotlap.envs.spec import Action, ContinuousAction, DiscreteAction, mask_width
from hotlap.errors import RunError

NO_LIMIT = 10**6  # a time limit this far off stands for none


class Probe:
    """One run of random play for `hotlap check`, which adds what it finds wrong to `findings`."""

    def __init__(
        self, env: Env, seed: int, findings: Findings, first_steps: FirstSteps, announce: Callable[[str], None]
    ) -> None:
        """`announce` is told of each call into the environment, before it is made."""
        self._first_steps, self._announce = first_steps, announce
        self._env, self._findings, self._rng = env, findings, np.random.default_rng(0)
        self._bounds = _bounds(env)
        self._seed = seed
        self._step: Step | None = None
        self.steps = self.episodes = 0
        self.masked, self._seconds = False, 0.0
        self.recorded: list[bytes] = []

    def run(self, steps: int, seconds: float, record: bool = False, until_an_end: bool = False) -> None:
        """Go on until `steps` steps or `seconds` seconds in all."""
        started = time.monotonic() - self._seconds
        while self.steps < steps and self._seconds < seconds and not (until_an_end and self.episodes):
            self._announce("Resetting it" if self._step is None else f"Step {self.steps + 1}")
            self._step = step = self._env.reset(self._seed) if self._step is None else self._advance(self._step)
            valid = _array(step.valid)
            self._look_at(step.obs, valid, "Observation")
            if not self._first_steps.over:
                self._first_steps.see(step)
            if record:
                seen = [_array(values)[valid] for values in (*step.obs.values(), step.reward)]
                self.recorded.append(hashlib.sha256(b"".join(values.tobytes() for values in seen)).digest())
            self._seconds = time.monotonic() - started

    def wait_for_an_end(self, steps: int, seconds: float) -> None:
        self.run(steps, seconds, until_an_end=True)
        # A declared limit may be further off than there was time to go.
        if not (self.episodes or self.steps < time_limit(self._env) < NO_LIMIT):
            self._findings.add(
                "endless",
                f"No episode ended in {self.steps:,} steps. If they never end, there is no return to log or evaluate.",
                "Add a time limit that sets `truncated`, such as gymnasium.wrappers.TimeLimit.",
            )

    def summary(self) -> str:
        return f"Took {self.steps:,} random steps in {self._env.spec.slots} slots; {self.episodes:,} episodes ended."

    def _advance(self, before: Step) -> Step:
        valid = _array(before.valid).copy()
        step = self._env.step(self._random_action(before, valid))
        self.steps += 1
        for name in ("reward", "terminated", "truncated", "valid"):
            if (shape := tuple(getattr(step, name).shape)) != valid.shape:
                raise RunError(f"The environment's '{name}' has shape {shape}, not {valid.shape}.")
        if step.action_mask is not None and not self.masked:
            self._findings.add("mask", *LATE_MASK)
        elif step.action_mask is None and self.masked:
            raise RunError("The environment must give an action_mask in every step, the first included, or in none.")
        self._require_finite("The reward", _array(step.reward), valid)
        terminated, truncated = _array(step.terminated) != 0, _array(step.truncated) != 0
        self.episodes += int((valid & (terminated | truncated)).sum())
        if (bootstraps := valid & truncated & ~terminated).any():
            if step.final_obs is None:
                self._findings.add("final", "An episode was truncated without final_obs.", "Set Step.final_obs.")
            else:
                self._look_at(step.final_obs, bootstraps, "Final observation")
        return step

    def _random_action(self, step: Step, valid: np.ndarray) -> Control:
        spec, self.masked = self._env.spec, step.action_mask is not None
        mask = np.ones((spec.slots, spec.mask_width), bool) if step.action_mask is None else _array(step.action_mask)
        if mask.shape != (shape := (spec.slots, spec.mask_width)):
            raise RunError(f"The environment's 'action_mask' has shape {mask.shape}, not {shape}.")
        edges = np.cumsum([mask_width(part) for part in spec.action_parts.values()])
        shares = zip(spec.action_parts.items(), np.split(mask != 0, edges, axis=1), strict=False)
        parts = {name: torch.from_numpy(self._random_part(part, share, valid)) for (name, part), share in shares}
        return parts if isinstance(spec.action, dict) else parts["action"]

    def _random_part(self, part: Action, mask: np.ndarray, valid: np.ndarray) -> np.ndarray:
        if isinstance(part, ContinuousAction):
            raw = self._rng.uniform(-1.2, 1.2, (len(mask), len(part.low)))  # so that the bounds themselves are tried
            control = np.clip(part.offset + raw * part.scale, part.low, part.high).reshape(-1, *part.shape)
            return control.astype(np.float32) if "float" in part.dtype else control.round().astype(np.int64)
        choices = []
        for legal in np.split(mask, np.cumsum(part.classes)[:-1], axis=1):
            if (stuck := valid & ~legal.any(1)).any():
                self._findings.add(
                    "empty mask",
                    f"The action mask is empty at step {self.steps}, slot {stuck.argmax()}: no action is legal.",
                    "End the episode when there is no legal action, or add one that does nothing.",
                )
            choices.append((self._rng.random(legal.shape) + legal).argmax(1))
        shape = () if isinstance(part, DiscreteAction) else part.shape
        return (np.stack(choices, 1) + part.start).reshape(-1, *shape)

    def _look_at(self, obs: Observations, rows: np.ndarray, kind: str) -> None:
        for name, group in self._env.spec.observations.items():
            if name not in obs:
                raise RunError(f"{kind} '{name}' is in the spec, but the environment left it out.")
            values = _array(obs[name])
            if values.shape != (shape := (len(rows), *group.shape)):
                problem = f"{kind} '{name}' has shape {values.shape}, not {shape}."
                self._findings.add(("shape", name), problem, "Make the spec and the observation agree.")
                continue
            self._require_finite(f"{kind} '{name}'", values, rows)
            if name in self._bounds:
                low, high = self._bounds[name]
                outside = ((values < low) | (values > high)) & (np.abs(values) <= LIMIT)
                if where := self._first(outside, values, rows):
                    element = np.argwhere(outside[rows])[0][1:]
                    self._findings.add(
                        ("outside", name),
                        f"{kind} '{name}' is outside its space {where}, not within "
                        f"{low[*element]:.5g} to {high[*element]:.5g}.",
                        "Widen the observation space's bounds if the value is right; otherwise mend or clip it.",
                    )

    def _require_finite(self, field: str, values: np.ndarray, rows: np.ndarray) -> None:
        if values.dtype.kind == "f" and (where := self._first(~(np.abs(values) <= np.float64(LIMIT)), values, rows)):
            self._findings.add(
                ("finite", field.lower().removeprefix("final ")),
                f"{field} is non-finite or beyond ±{LIMIT:g} {where}.",
                "Look for a division by zero or an unstable simulation, and end the episode before it happens.",
            )

    def _first(self, bad: np.ndarray, values: np.ndarray, rows: np.ndarray) -> str | None:
        """Describe the first bad value among the valid `rows`, or return None if there is none."""
        if not bad[rows].any():
            return None
        bad, values = bad.reshape(len(rows), -1), values.reshape(len(rows), -1)
        slot, index = np.argwhere(bad & rows[:, None])[0]
        element = f", element {index}" if bad.shape[1] > 1 else ""
        return f"at step {self.steps}, slot {slot}{element}: it is {values[slot, index]:g}"


def _bounds(env: Env) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the lowest and highest value of each element, for the groups that declare them."""
    bounds = {name: group.class_range() for name, group in env.spec.observations.items() if group.classes}
    for name, space in observation_parts(env.observation_space)[1].items() if isinstance(env, Adapter) else ():
        if (declared := bounds_of(space)) is not None:
            bounds[name] = declared
    return bounds


def _array(values: Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
