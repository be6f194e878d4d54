"""Atari games, through ale-py's vector environment.

ale-py emulates, repeats actions, and shrinks and stacks frames. Lives and rewards are handled here, since its own
`episodic_life` restarts the whole game at a lost life, and its clipping would hide the score.
"""

from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hotlap.distributed.cores import usable_cores
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import DiscreteAction, Group, Spec
from hotlap.envs.window import Window
from hotlap.errors import require_extra
from hotlap.ops.randomness import derive_seed
from hotlap.settings import Count, Fraction, Integer, Settings

GROUP = "obs"
SEEDS = 2**31  # The emulator's seeds are 32-bit integers, and a negative one means none.
FRAMES_PER_SECOND = 60
SCREEN, ZOOM = (210, 160), 3
# A copy's next game is seeded afresh once it has taken this many steps since its last seed. Resuming replays those
# steps, so they should be few, but seeding loads the cartridge again, which takes as long as hundreds of them.
RESEED_STEPS = 8192


class AtariConfig(Settings):
    """The `env.*` settings of an Atari game. A frame is a sixtieth of a second of play."""

    sticky_actions: Fraction = 0.0
    """The chance that a frame repeats the action of the frame before. Machado et al. (2018) use 0.25."""
    full_action_space: bool = False
    """Whether the policy chooses among all 18 actions, and not only those that the game uses."""
    frame_skip: Annotated[Count, Field(le=60)] = 4
    """The frames that an action lasts. The policy sees the brighter of the last two at each pixel."""
    frame_stack: Annotated[Count, Field(le=16)] = 4
    """The steps whose pictures make up an observation."""
    size: Annotated[Integer, Field(ge=16, le=160)] = 84
    """The side of the square that the screen is shrunk to."""
    grayscale: bool = True
    """Whether pictures are grey, and not in colour."""
    noop_max: Annotated[Integer, Field(ge=0, le=1000)] = 30
    """A game begins with a random number of idle frames, below this."""
    fire: bool = True
    """Whether FIRE is pressed at the start of a game and after a lost life, as some games wait for it."""
    episodic_life: bool = True
    """Whether a lost life ends the learner's episode. The game and its score go on."""
    clip_reward: bool = True
    """Whether the learner gets only the sign of each reward. The score is never clipped."""
    max_frames: Annotated[Count, Field(le=10**8)] = 108_000
    """The time limit of a game."""
    stuck_frames: Count | None = None
    """A game also ends after this many frames without a reward. Evaluation sets 18,000."""


def game_names() -> dict[str, str]:
    """Return the cartridge of each game for one player, such as `space_invaders` for `SpaceInvaders`."""
    require_extra("atari", "ale_py")
    import ale_py  # noqa: F401  Importing it registers the games.

    return {spec.name: spec.kwargs["game"] for spec in gymnasium.registry.values() if spec.namespace == "ALE"}


class Atari(Env):
    """Copies of one game. The emulators can't be saved, so the state is each copy's last seed and its actions since."""

    multithreaded = True
    simulates_on = "cpu"

    def __init__(self, cartridge: str, config: AtariConfig, slots: int) -> None:
        from ale_py import Action

        self._cartridge, self._config = cartridge, config
        self._games = _vector_env(cartridge, config, slots)
        actions = self._games.ale.get_action_set()
        self._fire = actions.index(Action.FIRE) if config.fire and Action.FIRE in actions else None
        frames = Group(shape=self._games.single_observation_space.shape, dtype="uint8", image=True, stacked=True)
        self.spec = Spec(slots=slots, observations={GROUP: frames}, action=DiscreteAction(classes=len(actions)))
        self.frames_per_second = FRAMES_PER_SECOND / config.frame_skip
        self._valid = torch.ones(slots, dtype=torch.bool)
        self._screen: _Screen | None = None
        self._window = Window()

    def reset(self, seed: int) -> Step:
        slots = self.spec.slots
        self._seeds = (seed % SEEDS + np.arange(slots)) % SEEDS
        self._actions = [bytearray() for _ in range(slots)]
        obs, info = self._games.reset(seed=self._seeds)
        self._lives, self._lost_life = info["lives"], np.zeros(slots, bool)
        # For the game in progress, these are the score, the steps, and the steps since the last reward.
        self._totals = np.zeros((3, slots), np.int64)
        return Step.first({GROUP: torch.from_numpy(obs)})

    def step(self, action: Tensor) -> Step:
        config, pressed = self._config, action.numpy(force=True).astype(np.int64)
        if self._fire is not None:
            pressed[self._lost_life] = self._fire
        for actions, each in zip(self._actions, pressed.tolist(), strict=True):
            actions.append(each)
        obs, reward, game_over, timed_out, info = self._games.step(pressed)

        score, steps, idle = self._totals
        score += reward
        steps += 1
        idle[:] = np.where(reward == 0, idle + 1, 0)
        restarted = game_over | timed_out
        stuck = ~restarted & (idle * config.frame_skip >= (config.stuck_frames or np.inf))
        ended = restarted | stuck
        self._lost_life, self._lives = ~ended & (info["lives"] < self._lives), info["lives"]
        true_return, true_length = torch.from_numpy(np.where(ended, self._totals[:2], 0.0))

        final_obs = None
        if np.count_nonzero(ended):
            final = obs.copy()
            if np.count_nonzero(timed_out):
                final[timed_out] = info["final_obs"][timed_out]
            final_obs, self._totals[:, ended] = {GROUP: torch.from_numpy(final)}, 0
            self._reseed(stuck | (ended & (np.array([*map(len, self._actions)]) >= RESEED_STEPS)), obs)
        return Step(
            obs={GROUP: torch.from_numpy(obs)},
            reward=torch.from_numpy((np.sign(reward) if config.clip_reward else reward).astype(np.float32)),
            terminated=torch.from_numpy(game_over | (self._lost_life & config.episodic_life)),
            truncated=torch.from_numpy(timed_out | stuck),
            valid=self._valid,
            final_obs=final_obs,
            episode_return=true_return,
            episode_length=true_length,
        )

    def _reseed(self, chosen: np.ndarray, obs: np.ndarray) -> None:
        """Start a game from a new seed in the chosen slots, and write their first observations into `obs`."""
        if not np.count_nonzero(chosen):
            return
        for slot in np.flatnonzero(chosen):
            self._seeds[slot], self._actions[slot] = derive_seed(int(self._seeds[slot]), "game") % SEEDS, bytearray()
        first, info = self._games.reset(seed=self._seeds[chosen], options={"reset_mask": chosen})
        obs[chosen], self._lives[chosen] = first[chosen], info["lives"][chosen]

    def state_dict(self) -> dict[str, Any]:
        arrays = {"seeds": self._seeds, "lives": self._lives, "lost_life": self._lost_life, "totals": self._totals}
        arrays |= {"actions": np.concatenate(self._actions), "steps": np.array([*map(len, self._actions)])}
        return {name: torch.tensor(values, device="cpu") for name, values in arrays.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All copies step together, so one with fewer steps to replay idles first, and is seeded just in time."""
        self._seeds, self._lives, self._lost_life, self._totals, joined, steps = (
            state[name].numpy().copy() for name in ("seeds", "lives", "lost_life", "totals", "actions", "steps")
        )
        self._actions = [bytearray(own) for own in np.split(joined, steps.cumsum()[:-1])]
        longest = int(steps.max())
        schedule = np.stack([np.pad(np.asarray(own), (longest - len(own), 0)) for own in self._actions], 1)
        for t in range(longest + 1):
            if np.count_nonzero(due := steps == longest - t):
                self._games.reset(seed=self._seeds[due], options={"reset_mask": due})
            if t < longest:
                self._games.step(schedule[t].astype(np.int64))

    def render(self) -> np.ndarray:
        self._screen = self._screen or _Screen(self._cartridge, self._config)
        return self._screen.after(int(self._seeds[0]), self._actions[0]).repeat(ZOOM, 0).repeat(ZOOM, 1)

    def show(self) -> bool:
        return self._window.show(self.render())

    def close(self) -> None:
        self._games = self._screen = None  # ale-py ends its threads only when it is collected.


class _Screen:
    """One more copy of the game, in colour and at full size, which repeats the moves of the first slot.

    The vector environment shows only the pictures that it has shrunk.
    """

    def __init__(self, cartridge: str, config: AtariConfig) -> None:
        in_colour = config.model_copy(update={"grayscale": False, "frame_stack": 1})
        self._game, self._shown = _vector_env(cartridge, in_colour, 1, SCREEN), 0
        self._actions: bytearray | None = None

    def after(self, seed: int, actions: bytearray) -> np.ndarray:
        """Return the picture [height, width, 3] after these actions. Each seed has a list of its own, which grows."""
        if actions is not self._actions:
            self._obs, self._actions, self._shown = self._game.reset(seed=seed)[0], actions, 0
        for action in actions[self._shown :]:
            self._obs = self._game.step(np.array([action]))[0]
        self._shown = len(actions)
        return self._obs[0, 0]


def _vector_env(cartridge: str, config: AtariConfig, copies: int, sides: tuple[int, int] | None = None) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    height, width = sides or (config.size, config.size)
    return AtariVectorEnv(
        cartridge,
        copies,
        num_threads=min(copies, usable_cores()),
        autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP,
        max_num_frames_per_episode=config.max_frames,
        repeat_action_probability=config.sticky_actions,
        full_action_space=config.full_action_space,
        img_height=height,
        img_width=width,
        grayscale=config.grayscale,
        stack_num=config.frame_stack,
        frameskip=config.frame_skip,
        maxpool=config.frame_skip > 1,
        noop_max=config.noop_max,
        use_fire_reset=config.fire,
        episodic_life=False,
        reward_clipping=False,
    )
