"""The share of a network call that the adapter of `cifar10` adds, in CPU time on one thread."""

import time

import torch

import dualkern as dk
from dualkern.models.fused import FusedUnet

torch.set_num_threads(1)
upgraded = dk.load("cifar10").net
networks = [FusedUnet(net, [500]) for net in (upgraded, upgraded.unet)]

with torch.no_grad():
    for network in networks:
        network.begin()
    for batch, pairs in [(8, 24), (1, 150)]:
        x, t = torch.randn(batch, 3, 32, 32), torch.full((batch,), 500)
        seconds = torch.empty(1 + pairs, 2)
        for pair in range(1 + pairs):
            for index in (pair % 2, 1 - pair % 2):
                start = time.process_time()
                networks[index](x, t)
                seconds[pair, index] = time.process_time() - start
        shares = (seconds[1:, 0] / seconds[1:, 1] - 1).quantile(torch.tensor([0.25, 0.5, 0.75]))
        low, middle, high = shares.tolist()
        print(f"batch {batch}: {middle:.1%} (quartiles {low:.1%} and {high:.1%}, {pairs} pairs)")
