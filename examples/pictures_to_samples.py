"""From a folder of pictures to samples: python pictures_to_samples.py FOLDER [STEPS]

Run it again to continue an interrupted run, or with more steps to extend it.
"""

import sys

import dualkern as dk

steps = int(sys.argv[2]) if sys.argv[2:] else 2000
for progress in dk.train(sys.argv[1], "run", dk.Recipe("tiny", size=32, steps=steps)):
    if progress.metrics:
        print(f"step {progress.step}: loss {progress.loss.total:.3f}")

dk.sample_to(dk.Sampler(dk.load("run"), steps=10), f"samples-{steps}.png", num=16)
