"""The collector's bookkeeping, which runs in NumPy on the CPU and in PyTorch on an accelerator."""

from contextlib import nullcontext

import pytest
import torch
from helpers import as_on_an_accelerator, engine
from toys import Aim, Scripted

from hotlap import GuardError, RunError
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Compiler, flatten
from hotlap.collect.episodes import EpisodeTracker
from hotlap.data.row_writer import RowWriter
from hotlap.data.small_arrays import cheap_view, read_numbers

on_either_device = pytest.mark.parametrize("device", [nullcontext, as_on_an_accelerator])


@on_either_device
def test_episodes_are_summed_across_rollouts_and_shortened_ones_are_left_out(device):
    def totals(done):
        reward, valid = torch.tensor([[1.0, 10], [2, 20], [4, 40]]), torch.ones(3, 2, dtype=torch.bool)
        return read_numbers(tracker.totals(*map(cheap_view, (reward, torch.tensor(done).bool(), valid))))

    with device():
        tracker = EpisodeTracker(2, torch.device("cpu"))
        tracker.restart(shortened=torch.tensor([False, True]))
        assert totals([[0, 0], [0, 0], [0, 0]]) == [0, 0, 0]
        saved = tracker.state_dict()
        assert totals([[0, 1], [1, 0], [0, 1]]) == [2, (7 + 3) + 60, 5 + 2]
        assert totals([[1, 0], [0, 1], [0, 0]]) == [2, (4 + 1) + 30, 2 + 2]
    assert saved["unfinished"].tolist() == [[7, 70], [3, 3]] and saved["shortened"].tolist() == [False, True]


@on_either_device
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda step: step.reward.fill_(torch.nan), GuardError, "reward at step 5"),
        (lambda step: step.obs["seen"].fill_(-1e16), GuardError, "The observation 'seen' at step 5"),
        (lambda step: step.final_obs["seen"].fill_(torch.inf), GuardError, "final observation 'seen' at step 5"),
        (lambda step: setattr(step, "final_obs", None), RunError, "without giving final_obs"),
    ],
)
def test_the_last_step_of_a_rollout_is_guarded(device, spoil, error, message):
    with device():
        collector, _ = engine(lambda: Scripted(lambda number, step: number == 5 and spoil(step)), horizon=5)
        with pytest.raises(error, match=message):
            collector.next()


class Overwriting(Compiler):
    """Runs steps eagerly, but gives the results of every bound call in the same tensors, as kernels do."""

    results = None

    def bind(self, step, *arguments):
        def call():
            fresh = step(*arguments)
            self.results = self.results or fresh
            torch._foreach_copy_(flatten(self.results), flatten(fresh))
            return self.results

        return call


class Keeping(Scripted):
    def step(self, action):
        step = super().step(action)
        self.actions[-1] = action
        return step


class KeepingAim(Aim):
    def step(self, action):
        self.actions.append(action)
        return super().step(action)


@pytest.mark.parametrize("make_env", [KeepingAim, Keeping])
def test_results_that_are_overwritten_change_neither_the_batch_nor_the_actions_that_an_environment_keeps(make_env):
    outcomes = []
    for compiler in (Compiler, Overwriting):
        accel = Accelerator()
        accel.compile = compiler("off")
        collector, _ = engine(make_env, accel=accel)
        batch = collector.next()
        kept = getattr(collector.env, "wrapped", [collector.env])[0].actions
        assert len(kept) == 8
        outcomes.append((batch.obs, batch.action, batch.extras, batch.reward, batch.truncated, kept))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_is_given_again_is_read_where_it_lies_now(dtype):
    column, values = torch.zeros(7, 2), torch.zeros(2, dtype=dtype)
    writer = RowWriter(["reward"], [column])
    for t in range(7):
        if t == 3:
            values.data = values.clone()
        writer.write(t, [values.add_(1) if t != 5 else -values])
    assert column[:, 1].tolist() == [1, 2, 3, 4, 5, -5, 6]
    values.data = torch.ones(1, dtype=dtype)
    with pytest.raises(RunError, match=r"'reward' has shape \(1,\), not \(2,\)"):
        writer.write(0, [values])
