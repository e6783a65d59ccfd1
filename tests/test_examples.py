import multiprocessing

import pytest

import keyedbatch as kb
from examples import ppo_cartpole, replay_buffer, robot_episodes


def test_ppo_learns():
    returns = ppo_cartpole.main(updates=16)
    assert returns[-1] > 4 * returns[0]


def test_dqn_resumes_and_learns(tmp_path):
    before, after = replay_buffer.main(tmp_path, steps=4000)
    assert sum(after) / len(after) > 4 * sum(before[:10]) / 10
    assert kb.Buffer.open(tmp_path / "replay")[:]["step"].tolist() == list(range(4000))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_action_chunks_are_learnt_through_workers(tmp_path, method):
    losses = robot_episodes.main(tmp_path / "episodes", episodes=60, start_method=method)
    assert losses[-1] < losses[0] / 20
