"""Robots on MuJoCo Warp. Its kernels take minutes to build, so the tests that simulate are slow ones."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_gpu import OnGpu, fake_gpu, moved
from helpers import slow
from numpy.testing import assert_allclose

import hotlap
from hotlap.accel.accelerator import Accelerator
from hotlap.collect.collector import Collector
from hotlap.config.overrides import as_tree, merge
from hotlap.config.recipes import load_recipe
from hotlap.errors import ConfigError, GuardError
from hotlap.locomotion import write_example_clip
from hotlap.nn.policy import build_policy

mujoco_warp = pytest.importorskip("mujoco_warp")
import warp  # noqa: E402

from hotlap.tasks.locomotion.engines import warp as engine  # noqa: E402

SCENE = '<mujoco><worldbody><geom type="box" size="1 1 0.05" pos="0.93 0 0.05"/></worldbody></mujoco>'
# Each case has a recipe and its `env.*` settings.
CASES = {
    "flat": ("go1-walk", {}),
    "reference": ("go1-walk", {"physics": "reference"}),
    "wind": ("go1-walk", {"randomize.wind": {"function": "test_warp:blow"}}),
    "stairs": ("go1-rough", {"terrain.kind": "stairs,blocks"}),
    "hills": ("go1-rough", {"terrain.kind": "slopes,noise"}),
    "scene": ("go1-walk", {"terrain.scene": "scene.xml", "scan.enabled": True}),
    "tracking": ("g1-track", {"motion": "clip.csv", "terminations": {"off_pose": None, "missed_step": None}}),
}


def made(case, backend="warp", slots=4, **settings):
    name, own = CASES[case]
    Path("scene.xml").write_text(SCENE)
    if case == "tracking" and not Path("clip.csv").exists():
        write_example_clip("clip.csv")
    recipe = load_recipe(name)
    env = merge(recipe.settings.get("env", {}), as_tree(own | settings), {"backend": backend})
    return recipe.make_env(recipe.env_config(**env), slots)


def wiggle(env, step):
    action = env.spec.action
    waves = torch.sin(step / 2 + torch.arange(env.slots * len(action.offset))).view(env.slots, -1)
    return torch.tensor(action.offset) + 0.2 * torch.tensor(action.scale) * waves


@pytest.fixture
def no_kernels(monkeypatch):
    """The robots stand still in the air, and all but Warp's own work is done."""
    for name in "step set_state set_const rays fwd_kinematics transmission fwd_velocity fwd_actuation".split():  # noqa: SIM905
        monkeypatch.setattr(mujoco_warp, name, lambda *_: None)
    monkeypatch.setattr(warp, "empty", warp.zeros)


@pytest.fixture
def on_fake_gpu(monkeypatch):
    """Warp keeps to its CPU device, and PyTorch sees its arrays as a GPU's."""
    warp.init()
    monkeypatch.setattr(engine, "_warp_device", lambda _: warp.get_device("cpu"))

    def as_tensor(array):
        with torch.device("cpu"):
            return OnGpu(warp.to_torch(array))

    monkeypatch.setattr(engine, "_as_tensor", as_tensor)


def collected(case, device, **settings):
    """Return the second batch of a short rollout in which episodes end, and the waits of a fake GPU during it."""
    with fake_gpu() if device == "cuda" else nullcontext([]) as waits:
        env = made(case, episode_seconds=0.06, **settings)
        policy = build_policy(env.spec, hotlap.ModelConfig(hidden=(8,)), hotlap.PPOConfig().networks, 0)
        collector = Collector(env, moved(policy) if device == "cuda" else policy, 5, Accelerator(device), 0)
        collector.next()
        waits.clear()
        return collector.next(), list(waits)


@pytest.mark.parametrize("case", ["flat", "stairs", *map(slow, ["hills", "scene", "tracking"])])
def test_on_a_gpu_a_step_waits_only_for_the_guard(case, no_kernels, on_fake_gpu):
    batch, waits = collected(case, "cuda")
    assert waits == ["actor.py:act"] * 5 + ["rollout.py:_sift_finals", "small_arrays.py:read_numbers"]
    assert batch.reward.is_cuda and 0 < len(batch.final_rows) == batch.truncated.sum().item() < 20


@pytest.mark.parametrize(("latency", "ages"), [(0, [0, 0]), (0.01, [1, 0]), (0.02, [1, 1]), (0.03, [2, 1])])
def test_each_substep_gets_the_targets_that_have_arrived(latency, ages, no_kernels, monkeypatch):
    warp_engine, seen = made("flat", slots=1).simulator.engine, []
    monkeypatch.setattr(mujoco_warp, "step", lambda _, data: seen.append(data.ctrl.numpy()[0, 0].item()))
    device = warp_engine.readings["qpos"].device
    targets = torch.arange(3.0, device=device)[None, :, None].expand(1, 3, 12)
    warp_engine.step(targets, torch.tensor([latency], device=device))
    assert seen == ages


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("qvel", torch.nan, "diverged in slot 2"), ("overflow", 1, "contacts of slot 2. Raise env.max_contacts")],
)
def test_lost_contacts_and_divergence_stop_the_run(name, value, message, no_kernels):
    env = made("flat")
    env.reset(0)
    env.simulator.engine.data(name)[2] = value
    with pytest.raises(GuardError, match=message):
        for step in range(2):
            env.step(wiggle(env, step)).reward.cpu()


def tune_the_solver(model, noise):
    return {"noslip_tolerance": model["noslip_tolerance"] + 1}


def raise_everything(model, noise):
    return {"geom_pos": model["geom_pos"] + 0.1}


def blow(model, noise):
    return {"density": model["density"] + 1.2, "wind": model["wind"] + noise.uniform(3, high=30)}


def test_what_warp_lacks_is_refused_by_name(no_kernels):
    with pytest.raises(ConfigError, match="can't vary geom_pos of what is fixed to the world"):
        made("flat", randomize={"floor": {"function": "test_warp:raise_everything"}}).reset(0)
    with pytest.raises(ConfigError, match="can't give each robot its own noslip_tolerance"):
        made("flat", randomize={"solver": {"function": "test_warp:tune_the_solver"}}).reset(0)
    robot = (Path(__file__).parents[2] / "examples/heavy_quadruped.xml").read_text()
    Path("robot.xml").write_text(robot.replace("<option ", '<option noslip_iterations="3" '))
    with pytest.raises(ConfigError, match=r"can't simulate this robot: noslip"):
        made("reference", model="robot.xml")
    with pytest.raises(ConfigError, match=r"env\.max_contacts has no effect, as it needs env\.backend=warp"):
        hotlap.train("go1-walk", env={"max_contacts": 9})


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_both_engines_give_the_same_trajectories_contacts_and_restarts(case, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # A GPU draws other random numbers.
    envs = [made(case, backend, episode_seconds=0.16, noise=0) for backend in ("mujoco", "warp")]
    first = [env.reset(3) for env in envs]
    torch.testing.assert_close(first[1].obs, first[0].obs, atol=1e-4, rtol=0)
    touching = restarts = 0
    sinking = (
        0.008 if case == "hills" else 0.004
    )  # On a height field, the two keep different ones of a foot's contacts.
    for step in range(12):
        ours, theirs = (env.step(wiggle(env, step)) for env in envs)
        assert torch.equal(ours.truncated, theirs.truncated) and torch.equal(ours.terminated, theirs.terminated)
        assert_allclose(envs[1].simulator.qpos, envs[0].simulator.qpos, atol=0.02)
        assert_allclose(envs[1].state().foot_heights, envs[0].state().foot_heights, atol=sinking)
        assert_allclose(theirs.reward, ours.reward, atol=0.02)
        for name in ours.obs:  # A robot that has just restarted has the same observations exactly.
            assert_allclose(theirs.obs[name][ours.truncated], ours.obs[name][ours.truncated], atol=1e-4)
        touching, restarts = touching + envs[1].state().contacts.sum(), restarts + ours.truncated.sum()
    assert touching > 24 and restarts >= 4


@pytest.mark.slow
def test_randomised_fields_and_the_constants_that_follow_agree(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    engines = []
    for backend in ("mujoco", "warp"):
        (env := made("flat", backend)).reset(5)
        engines.append(env.simulator.engine)
    varied = ("geom_friction", "body_mass", "body_ipos", "actuator_gainprm", "actuator_biasprm")
    for name in (*varied, "body_subtreemass", "dof_invweight0", "body_invweight0"):
        ours, theirs = (each.field(name).numpy() for each in engines)
        assert np.ptp(ours, axis=0).any()
        assert_allclose(theirs, ours, rtol=2e-3, atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_the_fake_gpu_collects_what_the_cpu_does(monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    expected = collected("stairs", "cpu")[0]
    request.getfixturevalue("on_fake_gpu")
    batch = collected("stairs", "cuda")[0]
    for name in ("reward", "final_rows"):
        torch.testing.assert_close(getattr(batch, name).cpu(), getattr(expected, name))
    torch.testing.assert_close(batch.final_obs["actor"].cpu(), expected.final_obs["actor"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_run_on_warp_resumes_exactly_and_is_scored_on_mujoco(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # On a GPU, Warp's contacts come in any order.
    settings = {"num_envs": 4, "algo": {"horizon": 4, "schedule": "constant"}, "env": {"backend": "warp"}}
    whole = hotlap.train("go1-walk", **settings, steps=64, out="whole", quiet=True)
    hotlap.train("go1-walk", **settings, steps=32, out="parts", quiet=True)
    parts = hotlap.resume("parts", steps=64, quiet=True)
    torch.testing.assert_close(parts._policy.state_dict(), whole._policy.state_dict(), atol=0, rtol=0)
    monkeypatch.delattr(engine, "WarpEngine")
    assert hotlap.evaluate("parts", episodes=1, env={"episode_seconds": 0.1})["length_mean"] == 5


@pytest.mark.gpu
def test_on_a_gpu_the_robots_move_as_in_mujoco():
    envs = [made("flat", backend, randomize={"enabled": False}, latency=0.01) for backend in ("mujoco", "warp")]
    for env in envs:
        env.reset(0)
    envs[1].load_state_dict(envs[0].state_dict())
    for step in range(6):  # The first runs Warp's kernels, and the rest replay their graph.
        for env in envs:
            env.step(wiggle(env, step))
        assert_allclose(envs[1].simulator.qpos, envs[0].simulator.qpos, atol=0.02)
    assert envs[1].device.type == "cuda"
