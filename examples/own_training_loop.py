"""The fused ops in your own loop, with your own network: it learns to draw bars."""

import torch
from torch import nn

import dualkern as dk


class Net(nn.Module):
    def __init__(self, channels=1, width=32):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, 2 * width))
        self.first = nn.Conv2d(channels, width, 5, padding=2)
        self.norm = nn.GroupNorm(4, width)
        self.last = nn.Conv2d(width, 2 * channels + 1, 5, padding=2)  # x̂, ε̂ and the gate

    def forward(self, x, t):
        scale, shift = self.time(t[:, None] / 250 - 2).chunk(2, 1)
        hidden = dk.group_norm_silu(
            self.first(x), 4, self.norm.weight, self.norm.bias, scale=scale, shift=shift
        )
        return self.last(hidden)


def bars(count):
    return torch.randn(count, 1, 1, 5).sign().expand(-1, -1, 5, -1)


torch.manual_seed(0)
net, schedule = Net(), dk.Schedule.linear(1000)
optimizer = torch.optim.Adam(net.parameters(), 5e-3)
for step in range(401):
    x0 = bars(64)
    noise, t = torch.randn(x0.shape), torch.randint(1000, (len(x0),))
    loss = dk.dual_loss(net(dk.q_sample(x0, noise, t, schedule), t), x0, noise, t, schedule)
    optimizer.zero_grad()
    loss.total.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.total:.3f}")

samples = dk.Sampler(dk.Denoiser(net, schedule, shape=(1, 5, 5), clip=1.0), steps=10).sample(64)
for row in samples[0, 0]:
    print("".join("#" if value > 0 else "." for value in row))
