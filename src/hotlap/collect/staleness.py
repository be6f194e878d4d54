"""Noticing that a `TensorEnv` has changed in a way that its compiled step would ignore."""

from typing import Any

from hotlap.accel.fingerprint import Fingerprint, fingerprint
from hotlap.envs.tensor.attributes import attributes_of, reassigned
from hotlap.envs.tensor.env import TensorEnv, stepper_of
from hotlap.errors import ConfigError

CHECK_EVERY = 2048  # This many steps pass between two checks that nothing has called for.


class StalenessCheck:
    """Compares the operations of the environment's step, with all their constants, to those that were compiled.

    That sees any Python value that the step reads, however deep it lies, and ignores those that it doesn't. It takes a
    few milliseconds, so it is done after `call_envs`, after an attribute was assigned, and otherwise only now and then.
    """

    def __init__(self, env: TensorEnv) -> None:
        self._env, self._stepper = env, stepper_of(env)
        self._compiled: Fingerprint | None = None
        self._attributes: dict[str, Any] = {}
        self._steps_left = 0

    @property
    def watching(self) -> bool:
        return self._compiled is not None

    def watch(self) -> None:
        """Take the environment as it is now for the one that was compiled."""
        self._compiled, self._stepper.after_call = self._fingerprint(), self._check
        self._attributes, self._steps_left = attributes_of(self._env), CHECK_EVERY

    def before_steps(self, steps: int) -> None:
        self._steps_left -= steps
        if self.watching and (self._steps_left < 0 or reassigned(self._env, self._attributes)):
            self._check()

    def _check(self) -> None:
        assert self._compiled is not None
        self._steps_left = 0  # If a callback catches the error, the next rollout raises it again.
        if not self._fingerprint().matches(self._compiled):
            names = " or ".join(f"`{name}`" for name in reassigned(self._env, self._attributes)) or "A Python value"
            raise ConfigError(
                f"{names} has changed, but the compiled step of {type(self._env).__name__} reads it and would keep its "
                "first value. Keep what varies in a tensor that you change in place, with `fill_` or `copy_`, or train "
                "with compile=off."
            )
        self._attributes, self._steps_left = attributes_of(self._env), CHECK_EVERY

    def _fingerprint(self) -> Fingerprint:
        return fingerprint(lambda: self._stepper.try_step(self._stepper.state)[0], [])
