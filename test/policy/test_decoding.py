import numpy as np
import pytest
import torch
from lerobot.policies.praxis import processor_praxis as processor
from lerobot.policies.praxis.praxis_core import bimanual, robot_io, single_arm, so101
from support.manifests import policy_settings

from praxis_ros.policy.decoding import decode_actions, normalize_state
from praxis_ros.rigs import RIGS

GRIP = so101.GripRange()


def lerobot(rig, normalization, state, tokens, cold):
    """LeRobot's normalised state and its actions, in SI units."""
    names = ("action_q01", "action_q99", "proprio_mean", "proprio_std")
    stats = robot_io.NormStats(*(np.float32(getattr(normalization, name)) for name in names))
    tokens, depth = torch.from_numpy(tokens)[None], 0 if cold else 1
    if rig == "so101":
        reading = np.degrees(state, dtype=float)
        reading[5] = GRIP.open + state[5] * (GRIP.closed - GRIP.open)
        session = so101.So101ServeSession(lambda clip: clip, stats, "cpu", n_views=1)
        frame = np.zeros((32, 32, 3), np.uint8)
        inputs = session.prepare({"state": reading, "image.exterior": frame})
        inputs.depth = depth
        return inputs.proprio[0, 0], so101.lerobot_to_model(session.finish(inputs, tokens), GRIP)

    step = processor.PraxisPoseProcessorStep()
    pose = step({"observation": {step.state_key: torch.from_numpy(state)}})
    pose = pose["observation"][step.state_key].numpy()
    module = single_arm if rig == "droid" else bimanual
    _, relative = module.decode_actions(tokens, stats, depth)
    if rig == "droid":
        arms = [single_arm.rel10_to_pose12(relative, pose)]
    else:
        arms = bimanual.rel20_to_pose12(relative, pose)
    commands = torch.from_numpy(np.hstack([np.column_stack(arm) for arm in arms]))
    actions = processor.PraxisCommandProcessorStep(n_arms=len(arms)).action(commands)
    return module.proprio_tensors(pose[None], stats, "cpu")[0][0, 0], actions.numpy()


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("name", RIGS)
def test_states_and_actions_are_lerobots(name, cold):
    rig, normalization = RIGS[name], policy_settings(name).normalization
    random = np.random.default_rng(3)
    for _ in range(20):  # wide enough to clip every scaled value, and the gripper on both sides
        state = random.uniform(-1.5, 1.5, len(rig.value_names)).astype(np.float32)
        tokens = random.normal(size=(6, 4 * len(normalization.action_q01))).astype(np.float32)
        expected_state, expected = lerobot(name, normalization, state, tokens, cold)

        normalized = normalize_state(rig, normalization, state)
        np.testing.assert_allclose(normalized, expected_state.numpy(), atol=2e-6, strict=True)
        actions = decode_actions(rig, normalization, tokens, state, cold)
        assert actions.dtype == np.float32
        assert actions.shape == expected.shape == (21 if cold else 24, len(rig.value_names))
        # LeRobot takes its angles from a float32 matrix, which costs digits near gimbal lock.
        assert np.abs(rig.difference(actions, expected)).max() < 1e-5


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", RIGS)
def test_no_broken_network_value_becomes_a_plausible_target(name, bad):
    rig, normalization = RIGS[name], policy_settings(name).normalization
    width = len(normalization.action_q01)
    for dimension in range(width):
        tokens = np.random.default_rng(0).normal(size=(6, 4 * width))
        tokens[2, dimension] = bad
        actions = decode_actions(rig, normalization, tokens, rig.example_state(), cold=False)
        assert np.isnan(actions).any(axis=1).nonzero()[0].tolist() == [8]


def test_tokens_that_name_no_rotation_give_no_pose():
    rig, normalization = RIGS["droid"], policy_settings().normalization
    actions = decode_actions(rig, normalization, np.zeros((6, 40)), rig.example_state(), cold=True)
    assert np.isnan(actions[:, 3:6]).all()
