"""A policy: a path of 16 points to an observed goal, sampled at batch 1 for each new goal."""

import torch
from torch import nn

import dualkern as dk

LENGTH, DIM = 16, 2


class Policy(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(LENGTH * DIM + DIM + 1, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, LENGTH * (2 * DIM + 1))),
        )

    def forward(self, path, t, goal):
        inputs = torch.cat([path.flatten(1), 4 * goal, t[:, None] / 250 - 2], 1)
        return self.layers(inputs).view(-1, LENGTH, 2 * DIM + 1)  # batch × time × features


torch.manual_seed(0)
policy, schedule = Policy(), dk.Schedule.cosine(1000)
optimizer = torch.optim.Adam(policy.parameters(), 2e-3)
for _ in range(600):
    goal = torch.rand(64, DIM) * 2 - 1
    path = torch.linspace(0, 1, LENGTH)[:, None] * goal[:, None]
    noise, t = torch.randn_like(path), torch.randint(1000, (64,))
    out = policy(dk.q_sample(path, noise, t, schedule, channel_dim=-1), t, goal)
    optimizer.zero_grad()
    dk.dual_loss(out, path, noise, t, schedule, channel_dim=-1).total.backward()
    optimizer.step()

# On CUDA the step is captured once, and each goal is copied into the graph.
model = dk.Denoiser(policy, schedule, shape=(LENGTH, DIM), clip=1.0, channel_dim=-1)
sampler = dk.Sampler(model, steps=5)
goals, ends = torch.tensor([[0.8, 0.2], [-0.5, 0.6], [0.1, -0.9]]), []
for goal in goals:
    ends.append(sampler(torch.randn(1, LENGTH, DIM), cond={"goal": goal[None]})[0, -1])
    print(f"goal {goal.numpy().round(2)}: the path ends at {ends[-1].numpy().round(2)}")
