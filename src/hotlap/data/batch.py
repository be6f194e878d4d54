"""What a source of experience hands to an algorithm."""

from dataclasses import dataclass

from torch import Tensor

from hotlap.envs.protocol import Observations


@dataclass(slots=True, kw_only=True)
class Memories:
    """Recurrent state, kept only where learning starts from it."""

    first: Tensor  # [T + 1, slots]: the observation begins an episode
    starts: Tensor  # [segments + 1, slots, width]: before each segment, and after the last
    final: Tensor  # [k, width]: before each final observation


@dataclass(slots=True, kw_only=True)
class Batch:
    """T steps of every slot, all finite, with invalid rows blank. It is good until the source's next batch.

    Row t is the transition from obs[t]. It leads to obs[t + 1], unless the episode ended there.
    """

    obs: Observations  # [T + 1, slots, ...]
    action: Tensor  # [T, slots, ...], raw: before scaling and clipping
    reward: Tensor  # [T, slots], like the next three
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    valid_after: Tensor  # [slots], of obs[T]
    continues: bool  # obs[0] is the previous batch's obs[T]
    extras: dict[str, Tensor]  # [T, slots, ...], such as log_prob
    # Truncation is rare, so its observations are kept apart instead of doubling the batch.
    final_rows: Tensor  # [k], as t * slots + slot; includes every truncated row
    final_obs: Observations  # [k, ...]
    steps: int  # the number of valid rows
    metrics: dict[str, float | None]
    action_mask: Tensor | None = None  # [T + 1, slots, width]
    final_action_mask: Tensor | None = None  # [k, width]
    version: int = 0  # how many batches had been learned from when its policy was published
    memories: Memories | None = None
    steps_elsewhere: int = 0  # in the batches that other learners have beside this one
