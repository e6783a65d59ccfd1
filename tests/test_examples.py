import multiprocessing

import pytest

import keyedbatch as kb
from examples import ppo_cartpole, replay_buffer


def test_ppo_learns():
    returns = ppo_cartpole.main(updates=16)
    assert returns[-1] > 4 * returns[0]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_replay_buffer_samples_its_own_rows(tmp_path, method):
    rows = 6000  # Enough for the workers to map the file.
    batches = replay_buffer.main(tmp_path / "buffer", capacity=rows, start_method=method)
    stored = {str(row) for row in kb.load(tmp_path / "buffer").tolist()}
    assert len(stored) == rows
    assert all(str(row) in stored for row in batches[-1].tolist())
