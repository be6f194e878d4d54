"""What the adapters for environments with Gymnasium spaces share: buffers, masks, saved state and pictures."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
import torch

from hotlap.envs.adapters.infos import SUCCESS, InfoSums
from hotlap.envs.adapters.mask_sources import observed_mask
from hotlap.envs.adapters.slot_infos import SlotInfos
from hotlap.envs.adapters.true_scores import restore_totals, running_totals
from hotlap.envs.adapters.wrappers import clipping_bounds
from hotlap.envs.calls import call_each
from hotlap.envs.layouts import nested, parts_of
from hotlap.envs.masks import LATE_MASK, flat_mask
from hotlap.envs.protocol import ABSENT, Env, Observations, Step
from hotlap.envs.spaces import spec_from_spaces
from hotlap.envs.spec import CLIPS, MASK, Spec, clipped_to
from hotlap.errors import ConfigError, GuardError, RunError


class ObservationBuffer:
    """Private copies of observations, since an environment may overwrite its own array when it steps or resets."""

    def __init__(self, spec: Spec) -> None:
        self._layout = spec.observation_layout
        self._integer_ranges = {
            name: group.class_range() if group.classes else (0, 255 if group.dtype == "uint8" else 1)
            for name, group in spec.observations.items()
            if group.dtype != "float32"
        }
        self.arrays = {
            name: np.zeros((spec.slots, *group.shape), group.dtype) for name, group in spec.observations.items()
        }
        self.tensors: Observations = {name: torch.from_numpy(array) for name, array in self.arrays.items()}
        # An observation that is one array of floats or bytes, as most are, needs no check but of its shape and type.
        only = self.arrays[self._layout] if isinstance(self._layout, str) else None
        self._only = only if only is not None and only.dtype in (np.float32, np.uint8) else None
        self._type = None if self._only is None else self._only.dtype
        self._shapes = (None, None) if self._only is None else (self._only.shape[1:], self._only.shape)
        # While this is a dict, it gets the groups that came in a wider type than float32, without rounding.
        self.unrounded: dict[str, np.ndarray] | None = {}

    def write(self, rows: int | slice, obs: Any) -> None:
        """Check an observation against its space, and copy it into one slot, or a batch into all of them."""
        only, shape = self._only, self._shapes[type(rows) is slice]
        if type(obs) is np.ndarray and obs.shape == shape and obs.dtype is self._type and not self.unrounded:
            only[rows] = obs  # type: ignore[index]
        else:
            self._check_and_write(rows, obs)

    def _check_and_write(self, rows: int | slice, obs: Any) -> None:
        parts = parts_of(self._layout, obs)
        for name, array in self.arrays.items():
            if name not in parts:
                raise RunError(f"Observation '{name}' is in the observation space, but the environment left it out.")
            values = np.asarray(parts[name])
            expected = array.shape if isinstance(rows, slice) else array.shape[1:]
            if values.shape != expected:  # NumPy would broadcast some of these silently
                raise RunError(f"Observation '{name}' has shape {values.shape}, but its space says {expected}.")
            if values.dtype.kind not in "biuf":
                values = _numbers(name, values)
            if name in self._integer_ranges and not (values.dtype == array.dtype and array.itemsize == 1):
                self._require_storable(name, values, rows)
            array[rows] = values
            if self.unrounded is not None and array.dtype == np.float32:
                if name not in self.unrounded and not np.can_cast(values.dtype, np.float32):
                    self.unrounded[name] = array.astype(np.float64)
                if name in self.unrounded:
                    self.unrounded[name][rows] = values

    def _require_storable(self, name: str, values: np.ndarray, rows: int | slice) -> None:
        """Refuse values that integers can't hold: NaN would pass the guard, and pixels from 0 to 1 would be black."""
        low, high = self._integer_ranges[name]
        outside = ~((values >= low) & (values <= high))
        wrong = outside
        if values.dtype.kind == "f" and (self.arrays[name].dtype != np.uint8 or 0 < values.max() < 1):
            wrong = outside | (values != np.round(values))  # other pixels lose little by being cut to whole numbers
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0])
            low, high = (np.broadcast_to(bound, values.shape)[index] for bound in (low, high))
            slot = index[0] if isinstance(rows, slice) else rows
            fault = f"outside {low} to {high}" if outside[index] else "but its space holds whole numbers"
            raise GuardError(f"Observation '{name}' in slot {slot} is {values[index]}, {fault}.")


def _numbers(name: str, values: np.ndarray) -> np.ndarray:
    for value in values.ravel().tolist():
        if not isinstance(value, Real | np.bool_):
            raise RunError(f"Observation '{name}' holds {value!r}, which is not a number.")
    return values.astype(float)


class Adapter(Env):
    """An `Env` around the user's environments, `wrapped`. Subclasses fill its arrays, which one `Step` shares."""

    simulates_on = "cpu"

    def __init__(
        self, envs: Sequence[Any], observations: gymnasium.Space, actions: gymnasium.Space, slots: int, agents: int = 1
    ) -> None:
        self.spec = spec_from_spaces(observations, actions, slots, agents)
        if isinstance(actions, gymnasium.spaces.Box) and (box := clipping_bounds(envs[0])) and not self.spec.mask_width:
            action = clipped_to(box.low, box.high, np.dtype(box.dtype).name)
            self.spec = self.spec.model_copy(update={"action": action, "deployment": {CLIPS: True}})
        self.observation_space = observations
        self.frames_per_second = getattr(envs[0], "metadata", {}).get("render_fps") or Env.frames_per_second
        self.wrapped = envs
        self._obs, self._final_obs = ObservationBuffer(self.spec), ObservationBuffer(self.spec)
        self._final_obs.unrounded = None
        self._reward = np.zeros(slots, np.float32)
        self._terminated, self._truncated = np.zeros(slots, bool), np.zeros(slots, bool)
        self._valid = np.ones(slots, bool)
        self._step = Step(
            obs=self._obs.tensors,
            reward=torch.from_numpy(self._reward),
            terminated=torch.from_numpy(self._terminated),
            truncated=torch.from_numpy(self._truncated),
            valid=torch.from_numpy(self._valid),
        )
        self._mask = np.ones((slots, self.spec.mask_width), bool)
        self._final_mask = np.zeros_like(self._mask)
        self._takes_masks = self.spec.mask_width > 0
        self._mask_key = observed_mask(observations, self.spec.mask_width)
        self._masked = self._started = False
        self.info_sums = InfoSums()
        self.slot_infos: SlotInfos | None = None  # An evaluation sets this.
        self.goal_groups: tuple[str, ...] = ()  # `keep_for_hindsight` sets these two.
        self.kept_info: dict[str, np.ndarray] = {}  # Each is [slots], and its reader puts ABSENT back.
        self._success = np.zeros(slots, np.float32)  # of each slot's latest episode
        self._scores: np.ndarray | None = None  # [2, slots]: the step's `episode_return` and `episode_length`

    @property
    def unrounded(self) -> Mapping[str, np.ndarray]:
        """The latest observations [slots, ...] as float64, of the groups that storing as float32 may round."""
        return self._obs.unrounded or {}

    def stop_keeping_unrounded(self) -> None:
        self._obs.unrounded = None

    def keep_for_hindsight(self, goal_groups: Sequence[str], info_names: Sequence[str]) -> None:
        """Give `final_obs` at terminations too, and keep those numbers of each step's `info`."""
        self.goal_groups = tuple(goal_groups)
        self.kept_info = {name: np.full(self.spec.slots, ABSENT) for name in info_names}

    def _first_step(self) -> Step:
        self._started = True
        return Step.first(self._step.obs, self._step.valid, self._step.action_mask)

    def _give_true_scores(self) -> np.ndarray:
        """Make every step carry the task's own returns and lengths, and return the array [2, slots] that holds them."""
        self._scores = np.zeros((2, self.spec.slots))
        self._step.episode_return, self._step.episode_length = torch.from_numpy(self._scores)
        return self._scores

    def _give_success(self) -> None:
        if self._step.success is None:
            self._step.success = torch.from_numpy(self._success)

    def _note_info(self, slot: int, numbers: Mapping[str, float], ended: bool) -> None:
        """Count the numbers of a slot's `info`. If its episode has ended, they say whether that was a success."""
        self.info_sums.add(numbers)
        for name, column in self.kept_info.items():
            column[slot] = numbers.get(name, ABSENT)
        if self.slot_infos is not None:
            self.slot_infos.add(slot, numbers, ended)
        if SUCCESS in numbers:
            self._give_success()
        if ended:
            self._success[slot] = abs(numbers.get(SUCCESS, 0)) > 0

    def _observe(self, slot: int, obs: Any, info: Mapping[str, Any]) -> None:
        self._obs.write(slot, obs)
        if self._takes_masks and ((mask := self._mask_in(obs, info)) is not None or self._masked):
            is_flat = type(mask) is np.ndarray and mask.dtype == bool and mask.shape == self._mask.shape[1:]
            self._mask[slot] = mask if is_flat else flat_mask(self.spec, mask)

    def _observe_final(self, slot: int, obs: Any, info: Mapping[str, Any]) -> None:
        self._final_obs.write(slot, obs)
        self._step.final_obs = self._final_obs.tensors
        if self._masked:
            mask = self._mask_in(obs, info)
            self._final_mask[slot] = False if mask is None else flat_mask(self.spec, mask)

    def _mask_in(self, obs: Any, info: Mapping[str, Any]) -> Any:
        """Return the mask in an observation or info, if any. From the first one on, every step carries masks.

        Evaluation can follow masks that start late, and training refuses them.
        """
        mask = None if not self._takes_masks else obs[self._mask_key] if self._mask_key else (info or {}).get(MASK)
        if mask is not None and not self._masked:
            if self._started and self.spec.turn_based:  # its collector keeps reading the first step
                raise ConfigError(" ".join(LATE_MASK))
            self._masked = True
            self._step.action_mask, self._step.final_action_mask = map(torch.from_numpy, (self._mask, self._final_mask))
        return mask

    def state_dict(self) -> dict[str, Any] | None:
        states = [saved_state(env) for env in self.wrapped]
        if any(state is None for state in states):
            return None
        return {"envs": states} | ({} if self._scores is None else {"totals": [*map(running_totals, self.wrapped)]})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env, saved in zip(self.wrapped, state["envs"], strict=True):
            env.load_state_dict(saved)
        for env, totals in zip(self.wrapped, state.get("totals", ()), strict=False):
            restore_totals(env, totals)

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return call_each(self.wrapped, name, args, kwargs)

    def render(self) -> np.ndarray:
        self._require_render_mode("rgb_array")
        return self.wrapped[0].render()

    def show(self) -> bool:
        self._require_render_mode("human")  # in this mode the environment draws by itself
        return True

    def _require_render_mode(self, mode: str) -> None:
        if getattr(self.wrapped[0], "render_mode", None) != mode:
            raise ConfigError(f"This needs an environment that was made with render_mode='{mode}'.")

    def close(self) -> None:
        for env in self.wrapped:
            env.close()


def native_actions(spec: Spec, control: Any) -> Any:
    """Return the actions in their space's own nesting and types, as a copy that the environment may keep."""
    if not isinstance(spec.action, dict):
        return control.numpy(force=True).astype(spec.action.dtype)
    parts = {name: control[name].numpy(force=True).astype(part.dtype) for name, part in spec.action.items()}
    return parts if spec.action_layout is None else nested(spec.action_layout, parts)


def saved_state(env: Any) -> Any:
    """Return the environment's state, or None if it can't be saved.

    Only the outermost class counts, as a wrapper such as TimeLimit has state that the inner one doesn't cover.
    """
    own = {*dir(type(env)), *getattr(env, "__dict__", ())}  # some wrappers pass every other name inwards
    return env.state_dict() if {"state_dict", "load_state_dict"} <= own else None
