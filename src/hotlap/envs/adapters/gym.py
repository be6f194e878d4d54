"""Adapters from Gymnasium's `Env` and `VectorEnv`."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from hotlap.distributed.outcomes import answers_in
from hotlap.envs.adapters.base import Adapter, native_actions
from hotlap.envs.adapters.infos import FINAL, SUCCESS, columns_in, numbers_in
from hotlap.envs.adapters.mask_sources import INFO_NAMES, NO_INFO, MaskFinder
from hotlap.envs.adapters.true_scores import (
    SCORE,
    Scorekeeper,
    keep_scores_of_copy,
    recorded_keys,
    recorders_in,
    watch_vector_recorder,
)
from hotlap.envs.adapters.vector_copies import keep_terminal_obs_of_copy, prepare_copy
from hotlap.envs.adapters.wrappers import in_each_copy
from hotlap.envs.calls import call_copy, call_each, encode_call_for_children, find_method
from hotlap.envs.layouts import parts_of, row_of
from hotlap.envs.masks import flat_masks
from hotlap.envs.protocol import ABSENT, Control, Observations, Step
from hotlap.envs.spec import MASK
from hotlap.errors import ConfigError, RunError
from hotlap.ops.global_generators import seed_generators

# The next obs and info, the reward, terminated, truncated, a truncated episode's last obs and info, the numbers in the
# step's info, and the return and length of the task's own episode if that ended. The last three may be None.
Outcome = tuple[Any, Any, Any, bool, bool, Any, Any, Any]
FINAL_OBS = ("final_obs", "final_observation")  # the second is from before Gymnasium 1.0


class SingleEnv:
    """One Gymnasium environment, which restarts as soon as its episode ends.

    Of `info`, only the mask and the numbers are passed on. The rest might not survive the way back from a subprocess.
    """

    def __init__(self, env: gymnasium.Env, mask_width: int) -> None:
        self.env: Any = env
        self._masks = MaskFinder(env, env.observation_space, env.action_space, mask_width)
        self._scorekeeper = Scorekeeper(env) if recorders_in(env) else None
        self._unlogged = recorded_keys(env)
        self._keeps_terminal_obs = False

    def keep_terminal_obs(self) -> None:
        self._keeps_terminal_obs = True

    def reset(self, seed: int | None = None) -> tuple[Any, Mapping[str, Any]]:
        return self._restart(seed)[:2]

    def _restart(self, seed: int | None) -> tuple[Any, Mapping[str, Any], Any]:
        """Return the first observation and mask, and the score of the task's episode if the reset has ended one."""
        reset = self.env.reset if seed is None else partial(self.env.reset, seed=seed)
        given: Any = reset() if self._scorekeeper is None else self._scorekeeper.reset(reset)
        if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping | None)):
            raise RunError(f"The environment's reset must return (observation, info), not this {type(given).__name__}.")
        return given[0], self._masks.as_info(given[1]), given[1].get(SCORE) if given[1] else None

    def step(self, action: Any) -> Outcome:
        given: Any = (
            self.env.step(action) if self._scorekeeper is None else self._scorekeeper.step(self.env.step, action)
        )
        if not isinstance(given, (tuple, list)) or len(given) != 5:
            raise RunError("The environment's step must return five values: obs, reward, terminated, truncated, info.")
        obs, reward, terminated, truncated, info = given
        if isinstance(reward, np.ndarray):
            if reward.size != 1:
                raise RunError(f"The environment's reward must be one number, not an array of shape {reward.shape}.")
            reward = reward.item()
        numbers = numbers_in(info, self._unlogged) if info else None
        score = info.get(SCORE) if self._scorekeeper is not None and info else None
        if not (terminated or truncated):
            return obs, self._masks.as_info(info), reward, False, False, None, numbers, score
        terminated, truncated = bool(terminated), bool(truncated)
        # The reset may overwrite the last observation and mask.
        kept = self._keeps_terminal_obs
        final = (
            copy.deepcopy((obs, self._masks.as_info(info, ask=kept or not terminated))) if truncated or kept else None
        )
        obs, mask, cut_short = self._restart(None)
        return obs, mask, reward, terminated, truncated, final, numbers, cut_short if score is None else score


class GymEnvs(Adapter):
    """Separate Gymnasium environments, stepped in turn and reset as soon as they end."""

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        for kind in ("observation_space", "action_space"):
            if not isinstance(getattr(envs[0], kind, None), gymnasium.Space):
                raise ConfigError(f"The environment needs an `{kind}`, from gymnasium.spaces.")
        super().__init__(envs, envs[0].observation_space, envs[0].action_space, len(envs))
        self._singles = [SingleEnv(env, self.spec.mask_width) for env in envs]
        if all(map(recorders_in, envs)):
            self._give_true_scores()

    def reset(self, seed: int) -> Step:
        for slot, (obs, info) in enumerate(self._reset_each(range(seed, seed + self.spec.slots))):
            self._observe(slot, obs, info)
        return self._first_step()

    def step(self, action: Control) -> Step:
        self._step.final_obs = None
        actions = native_actions(self.spec, action)
        if isinstance(action, dict):
            actions = [row_of(actions, slot) for slot in range(self.spec.slots)]
        self._terminated.fill(False)
        self._truncated.fill(False)
        if (scores := self._scores) is not None:
            scores.fill(0)
        for slot, outcome in enumerate(self._step_each(actions)):
            obs, info, self._reward[slot], terminated, truncated, final, numbers, score = outcome
            if terminated or truncated:
                self._terminated[slot], self._truncated[slot] = terminated, truncated
                self._note_info(slot, numbers or NO_INFO, ended=True)
            elif numbers:
                self._note_info(slot, numbers, ended=False)
            if score is not None and scores is not None:
                scores[:, slot] = score
            if final is not None:
                self._observe_final(slot, *final)
            self._observe(slot, obs, info)
        return self._step

    def keep_for_hindsight(self, goal_groups: Sequence[str], info_names: Sequence[str]) -> None:
        super().keep_for_hindsight(goal_groups, info_names)
        for single in self._singles:
            single.keep_terminal_obs()

    def _reset_each(self, seeds: Sequence[int]) -> Iterable[tuple[Any, Any]]:
        return map(SingleEnv.reset, self._singles, seeds)

    def _step_each(self, actions: Sequence[Any]) -> Iterable[Outcome]:
        """Step lazily, so that each observation is copied before the next environment, which may share it, steps."""
        return map(SingleEnv.step, self._singles, actions)


class GymVectorEnv(Adapter):
    """A Gymnasium `VectorEnv`, in any of its three autoreset modes."""

    bookkeeping: tuple[str, ...] = ("env_id",)  # keys of `info` that are not logged

    def __init__(self, env: VectorEnv) -> None:
        super().__init__([env], env.single_observation_space, env.single_action_space, env.num_envs)
        # The attribute comes first, because some Gymnasium releases share one metadata dict between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._mode_is_assumed = "autoreset_mode" not in env.metadata and not hasattr(env.unwrapped, "autoreset_mode")
        width, same_step = self.spec.mask_width, self._mode is AutoresetMode.SAME_STEP
        self._has_copies = bool(width or same_step) and any(in_each_copy(env, partial(prepare_copy, width, same_step)))
        self._masks = MaskFinder(env, env.single_observation_space, env.single_action_space, width)
        keys_of_copies = in_each_copy(env, recorded_keys)
        self._unlogged = {SCORE, *FINAL, *self.bookkeeping, *recorded_keys(env)}.union(*keys_of_copies)
        if keys_of_copies and all(keys_of_copies):
            in_each_copy(env, keep_scores_of_copy)
            self._give_true_scores()
        elif recorders := recorders_in(env):
            watch_vector_recorder(recorders[-1], self._give_true_scores())

    def reset(self, seed: int) -> Step:
        self._valid[:] = True
        self._observe_all(*self._reset_all(seed))
        return self._first_step()

    def step(self, action: Control) -> Step:
        if self._scores is not None:
            self._scores.fill(0)
        outcome = self.wrapped[0].step(native_actions(self.spec, action))
        obs, self._reward[:], self._terminated[:], self._truncated[:], info = outcome
        self._observe_all(obs, info)
        done = self._terminated | self._truncated
        if self._mode_is_assumed and any(key in info for key in FINAL_OBS):
            self._mode = AutoresetMode.SAME_STEP
        if info:
            self._read_info(info, done)
        elif self._step.success is not None:
            self._success[done] = 0
        if self._mode is AutoresetMode.NEXT_STEP:
            self._valid[:] = ~done  # the slot's next step only resets it
        self._step.final_obs = self._finish_episodes(obs, info, done) if np.count_nonzero(done) else None
        return self._step

    def keep_for_hindsight(self, goal_groups: Sequence[str], info_names: Sequence[str]) -> None:
        super().keep_for_hindsight(goal_groups, info_names)
        if self._has_copies:
            in_each_copy(self.wrapped[0], keep_terminal_obs_of_copy)

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A method of the VectorEnv or its wrappers gives one answer. Otherwise each copy within gives one."""
        (env,) = self.wrapped
        if find_method(env, name) is None:
            if isinstance(env.unwrapped, SyncVectorEnv):
                return call_each(env.unwrapped.envs, name, args, kwargs)
            if isinstance(env.unwrapped, AsyncVectorEnv):
                call = encode_call_for_children(name, args, kwargs)
                return answers_in(in_each_copy(env, partial(call_copy, call)))
        return call_each([env], name, args, kwargs)

    def render(self) -> np.ndarray:
        return super().render()[0]

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        if isinstance(core := self.wrapped[0].unwrapped, AsyncVectorEnv):  # each process has generators of its own
            core.set_attr("hotlap_seed", [partial(seed_generators, seed + slot) for slot in range(core.num_envs)])
            core.call("hotlap_seed")
        return self.wrapped[0].reset(seed=seed)

    def _observe_all(self, obs: Any, info: Mapping[str, Any], rows: np.ndarray | slice = slice(None)) -> None:
        """Store a batch of observations, and the masks of `rows`, which are the slots that `info` speaks for."""
        self._obs.write(slice(None), obs)
        if not self._takes_masks:
            return
        if (given := self._mask_in(obs, self._mask_info(info))) is not None:
            masks = flat_masks(self.spec, given, self.spec.slots)
            self._mask[rows] = masks[rows]
        elif self._masked:
            self._mask[rows] = True

    def _read_info(self, info: Any, done: np.ndarray) -> None:
        """Count the numbers of the slots that really stepped, and note the scores and successes of ended episodes."""
        columns = columns_in(info, self.spec.slots, self._unlogged)
        if isinstance(info, Mapping) and (final := info.get("final_info")) is not None:
            # In the rows that were reset within this step, the rest of `info` is the reset's.
            restarted, last = info.get("_final_info", done), columns_in(final, self.spec.slots, self._unlogged)
            if SUCCESS in columns:  # A vector wrapper has no other place for it.
                last.setdefault(SUCCESS, columns[SUCCESS])
            columns = {
                name: np.where(restarted, last.get(name, np.nan), columns.get(name, np.nan)) for name in columns | last
            }
            self._read_scores(final)
        self._read_scores(info)
        self.info_sums.add_columns(columns, self._valid)
        for name, column in self.kept_info.items():
            column[:] = columns.get(name, ABSENT)
        if self.slot_infos is not None:
            self.slot_infos.add_columns(columns)
        if SUCCESS in columns:
            self._give_success()
        if self._step.success is not None:
            np.copyto(self._success, np.abs(columns.get(SUCCESS, 0)) > 0, where=done)

    def _read_scores(self, info: Any) -> None:
        """Take the scores that the copies have put in `info`, which a wrapper may have made a list of dicts."""
        if self._scores is None:
            return
        if not isinstance(info, Mapping):
            for slot, row in enumerate(info):
                for each in (row, row.get("final_info")) if row else ():
                    if each and SCORE in each:
                        self._scores[:, slot] = each[SCORE]
        elif SCORE in info:
            np.copyto(self._scores, info[SCORE].T, where=info[SCORE][:, 1] > 0)

    def _mask_info(self, info: Mapping[str, Any], ask: bool = True) -> Mapping[str, Any]:
        if self._mask_key:
            return NO_INFO
        if MASK in info:
            return {MASK: _without_filler(info, MASK)}
        if self._has_copies:  # they have put theirs under that name, so only a vector wrapper's method is left to ask
            return self._masks.as_info(None, ask=ask)
        return self._masks.as_info({name: _without_filler(info, name) for name in INFO_NAMES & info.keys()}, ask=ask)

    def _finish_episodes(self, obs: Any, info: Mapping[str, Any], done: np.ndarray) -> Observations:
        """Restart the slots that need it, and return the observations that ended their episodes."""
        self._final_mask[:] = False if self._mode is AutoresetMode.SAME_STEP else self._mask
        if self._mode is AutoresetMode.NEXT_STEP:
            return self._obs.tensors
        if self._mode is AutoresetMode.DISABLED:
            self._final_obs.write(slice(None), obs)
            obs, info = self.wrapped[0].reset(options={"reset_mask": done})
            self._observe_all(obs, info, rows=done)
            self._read_scores(info)
        elif slots := np.flatnonzero(done if self.goal_groups else self._truncated).tolist():
            self._read_final_obs(obs, info, slots)
        return self._final_obs.tensors

    def _read_final_obs(self, obs: Any, info: Mapping[str, Any], slots: list[int]) -> None:
        if (final := next((info[key] for key in FINAL_OBS if key in info), None)) is None:
            raise RunError("A same-step VectorEnv ended an episode without giving info['final_obs'].")
        if isinstance(final, Mapping) or (isinstance(final, tuple) and isinstance(self.spec.observation_layout, list)):
            final = {slot: row_of(final, slot) for slot in slots}
        last_info = info.get("final_info") if self._masked else None
        masks = self._mask_info(last_info, ask=False).get(MASK) if isinstance(last_info, Mapping) else None
        for slot in slots:
            if not self._has_copies:
                self._require_apart(final[slot], obs)
            self._observe_final(slot, final[slot], NO_INFO if masks is None else {MASK: row_of(masks, slot)})

    def _require_apart(self, final: Any, obs: Any) -> None:
        """Refuse a final observation that shares its memory with the observation after the reset."""
        last, following = (parts_of(self.spec.observation_layout, each) for each in (final, obs))
        arrays = [(last[name], values) for name, values in following.items() if name in last]
        if all(isinstance(one, np.ndarray) and np.may_share_memory(one, other) for one, other in arrays):
            raise RunError(
                "info['final_obs'] is the same array as the observation, so the reset has overwritten it. "
                "Copy it before resetting."
            )


def _without_filler(info: Mapping[str, Any], key: str) -> Any:
    """Return `info[key]` with None where a VectorEnv filled in zeros. `_key` lists the copies that gave a value."""
    value, present = info[key], info.get(f"_{key}")
    if isinstance(value, Mapping):
        flags = {f"_{inner}" for inner in value}
        return {inner: _without_filler(value, inner) for inner in value if inner not in flags}
    if present is None or np.all(present):
        return value
    return np.fromiter((row if given else None for row, given in zip(value, present, strict=True)), object)
