"""What a source of experience hands to an algorithm."""

from dataclasses import dataclass

from torch import Tensor

from hotlap.envs.protocol import Observations


@dataclass(slots=True, kw_only=True)
class Memories:
    """The states of a recurrent policy during a batch. Only those that learning starts from are kept."""

    first: Tensor
    """Whether each observation begins an episode, [T + 1, slots]."""
    starts: Tensor
    """The state before each segment of consecutive steps, and after the last: [segments + 1, slots, width]."""
    final: Tensor
    """The state before each of the batch's final observations, [k, width]."""


@dataclass(slots=True, kw_only=True)
class Batch:
    """The experience of T steps in every slot. A slot is the place of one agent in the environments.

    Row t is the transition from `obs[t]`. It leads to `obs[t + 1]`, unless the episode ended there. Every number is
    finite. In an invalid row the observation and the reward are zero, and `terminated` and `truncated` are false. The
    next batch overwrites these tensors, so copy what must last longer.
    """

    obs: Observations
    """The raw observations by group, each [T + 1, slots, ...]. The last row is what follows the last step."""
    action: Tensor
    """The raw actions [T, slots, ...]: before scaling and clipping, and with classes counted from 0."""
    reward: Tensor
    """The rewards [T, slots], as the environment gave them."""
    terminated: Tensor
    """Whether the episode ended for good at this step, so that nothing is bootstrapped: [T, slots]."""
    truncated: Tensor
    """Whether a time limit ended the episode at this step, [T, slots]. If it also terminated, that wins."""
    valid: Tensor
    """Whether the slot held an agent at this step, [T, slots]. Leave the other rows out of every loss."""
    valid_after: Tensor
    """Whether the slot holds an agent at `obs[T]`, [slots]."""
    continues: bool
    """Whether `obs[0]` is the previous batch's `obs[T]`. It is not after the environments were reset."""
    extras: dict[str, Tensor]
    """What acting recorded, each [T, slots, ...]. A stochastic head gives the action's `log_prob`.

    With `algo.her`, it also has the numbers of `info` that `compute_reward` reads, as `info/NAME`.
    """
    final_rows: Tensor
    """The k rows that have a final observation, as t * slots + slot. Every truncated row is among them.

    With `algo.her`, so is every terminated one.
    """
    final_obs: Observations
    """The observations [k, ...] that those rows led to before the reset, which a truncated row bootstraps from."""
    steps: int
    """The number of valid rows."""
    metrics: dict[str, float | None]
    """The environments' numbers to log, such as `return_mean`. One is None if there was nothing to measure."""
    action_mask: Tensor | None = None
    """The legal actions [T + 1, slots, actions] at each observation, if the environment gives masks."""
    final_action_mask: Tensor | None = None
    """The legal actions [k, actions] at each final observation."""
    version: int = 0
    """How many batches had been learned from when the policy that collected this one was published."""
    memories: Memories | None = None
    """The states of a recurrent policy, or None for any other."""
    steps_elsewhere: int = 0
    """The valid rows in the batches that the other learners got at the same time."""
