import keyedbatch as kb
from examples import ppo_cartpole, replay_buffer


def test_ppo_learns():
    returns = ppo_cartpole.main(updates=16)
    assert returns[-1] > 4 * returns[0]


def test_replay_buffer_samples_its_own_rows(tmp_path):
    batches = replay_buffer.main(tmp_path / "buffer", capacity=50)
    stored = kb.load(tmp_path / "buffer").tolist()
    assert len({str(row) for row in stored}) == 50
    assert all(row in stored for row in batches[-1].tolist())
