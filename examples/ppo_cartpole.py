"""Train PPO on CartPole. A rollout is one container of batch size (time, env)."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical
from tqdm import trange

from keyedbatch import BatchedDict

ENVS, STEPS, EPOCHS, MINIBATCH = 16, 128, 6, 256
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 1e-3


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    def forward(self, batch):
        return Categorical(logits=self.actor(batch.obs)), 10 * self.critic(batch.obs).squeeze(-1)


@torch.no_grad()
def collect(agent, envs, state, device):
    steps = []
    for _ in range(STEPS + 1):
        policy, value = agent(state.to(device))
        action = policy.sample()
        step = state | {"action": action, "log_prob": policy.log_prob(action), "value": value}
        obs, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        step["next"] = {"reward": reward, "terminated": terminated}
        steps.append(step.to("cpu", torch.float32))
        state = BatchedDict(obs=obs, ended=terminated | truncated)
    rollout = torch.stack(steps)
    rollout.names = ["time", "env"]
    return rollout, state


def add_advantages(rollout):
    """The step after an episode ends only resets the environment, so no advantage flows back through it."""
    now, after = rollout[:-1], rollout[1:]
    errors = now["next", "reward"] + GAMMA * after.value * ~now["next", "terminated"] - now.value
    now["advantage"] = torch.zeros_like(errors)
    running = 0
    for t in reversed(range(STEPS)):
        running = now.advantage[t] = errors[t] + GAMMA * LAMBDA * running * ~after.ended[t]
    return now


def improve(agent, optimizer, rollout, device):
    for _ in range(EPOCHS):
        for batch in rollout[~rollout.ended].batches(MINIBATCH, shuffle=True, drop_last=True):
            batch = batch.to(device)
            policy, value = agent(batch)
            ratio = (policy.log_prob(batch.action) - batch.log_prob).exp()
            advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = 0.005 * (value - batch.value - batch.advantage).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def main(updates=120, seed=0):
    torch.manual_seed(seed)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    envs = gym.make_vec("CartPole-v1", ENVS)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=32)
    agent = Agent().to(device)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE)
    state = BatchedDict(obs=envs.reset(seed=seed)[0], ended=[False] * ENVS)
    returns = []
    for update in (progress := trange(updates, unit="update")):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
        rollout, state = collect(agent, envs, state, device)
        rollout = add_advantages(rollout)
        improve(agent, optimizer, rollout, device)
        returns.append(sum(envs.return_queue) / len(envs.return_queue))
        progress.set_postfix(episode_return=f"{returns[-1]:.0f}")
    print(
        "Mean episode return:", " -> ".join(f"{value:.0f}" for value in returns[:: max(updates // 8, 1)] + returns[-1:])
    )
    surprises = rollout.gather("time", rollout.advantage.abs().topk(2, dim=0).indices).flatten()
    print("The two most surprising steps of each environment:", surprises, sep="\n")
    return returns


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
