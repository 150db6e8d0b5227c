"""A recurrent policy, trained on rollouts in which episodes end at any step.

The agent sees a sign, walks down a corridor of random length, and at its end must turn the way that the sign
pointed. Acting takes one step at a time, so it calls the cell alone. Learning replays a whole rollout in one
fused call, where `reset=` clears a row's state wherever a new episode began.
"""

import torch
from torch import nn
from torch.distributions import Categorical

import fusedrnn


class Corridors:
    """A batch of environments. Each starts a new episode as soon as its last one ends."""

    def __init__(self, count):
        self.sign = torch.zeros(count, dtype=torch.long)  # 0 for left and 1 for right
        self.steps_left = torch.zeros(count, dtype=torch.long)
        self._advance()

    def _advance(self):
        self.starting = self.steps_left == 0
        self.sign = torch.where(self.starting, torch.randint_like(self.sign, 2), self.sign)
        self.steps_left = torch.where(self.starting, torch.randint_like(self.sign, 2, 8), self.steps_left - 1)

    def observe(self):
        """Whether the agent sees a sign to the left, a sign to the right, or the corridor's end."""
        left, right = self.starting & (self.sign == 0), self.starting & (self.sign == 1)
        return torch.stack([left, right, self.steps_left == 0], dim=1).float()

    def step(self, action):
        """The reward is 1 for the correct turn at the end, -1 for the wrong one, and 0 on the way."""
        reward = torch.where(action == self.sign, 1.0, -1.0) * (self.steps_left == 0)
        self._advance()
        return reward


class Policy(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.memory = fusedrnn.Recurrent(fusedrnn.cells.LayerNormGRUCell(3, hidden_size))
        self.head = nn.Linear(hidden_size, 2)

    def act(self, observation, state, starting):
        """One step: the distribution of actions [B], and the new state."""
        state = self.memory.cell(observation, state.masked_fill(starting[:, None], 0))
        return Categorical(logits=self.head(state)), state

    def forward(self, observations, state, starts):
        """The same for a whole rollout: the distribution of actions [T, B]."""
        states, _ = self.memory(observations, state, reset=starts)
        return Categorical(logits=self.head(states))


@torch.no_grad()
def roll_out(policy, corridors, state, steps):
    history = []
    for _ in range(steps):
        observation, starting = corridors.observe(), corridors.starting
        choices, state = policy.act(observation, state, starting)
        action = choices.sample()
        history.append((observation, starting, action, choices.log_prob(action), corridors.step(action)))
    return [torch.stack(column) for column in zip(*history, strict=True)], state


def train(rollouts=20, environments=16, hidden_size=32):
    """Returns the share of correct turns in each rollout."""
    torch.manual_seed(0)
    policy, corridors = Policy(hidden_size), Corridors(environments)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    state, successes = torch.zeros(environments, hidden_size), []
    for rollout in range(rollouts):
        first_state = state  # episodes run on from one rollout into the next
        (observations, starts, actions, log_probs, rewards), state = roll_out(policy, corridors, state, 32)
        for _ in range(4):
            # This is PPO's clipped loss. A reward follows its action at once, so it serves as the advantage.
            ratio = (policy(observations, first_state, starts).log_prob(actions) - log_probs).exp()
            loss = -torch.minimum(ratio * rewards, ratio.clamp(0.8, 1.2) * rewards).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        successes.append(((rewards > 0).sum() / rewards.count_nonzero()).item())
        if rollout % 4 == 0 or rollout == rollouts - 1:
            print(f"rollout {rollout:2}  correct turns {successes[-1]:.0%}")
    return successes


if __name__ == "__main__":
    train()
