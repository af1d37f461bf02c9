"""Samplers among threads, and their copies."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dualkern as dk
from tests.fused.networks import unet
from tests.helpers import SCHEDULE, SmallNet
from tests.sampling.test_graphs import captures, where  # noqa: F401

PATIENCE = 60  # seconds after which a deadlock fails


def denoiser(network):
    return dk.Denoiser(network, SCHEDULE, "sample", (3, 8, 8))


def in_threads(*calls):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return [future.result() for future in [pool.submit(call) for call in calls]]
    finally:
        sys.setswitchinterval(before)


@pytest.mark.parametrize("shared", ["sampler", "module"])
@pytest.mark.parametrize("name", ["centered", "mish"])
def test_threads_get_the_images_of_one_thread(name, shared):
    network = unet(name, dropout=0.5).train()
    kinds = [type(module) for module in network.modules()]
    samplers = [dk.Sampler(denoiser(network), 2, fuse=fuse) for fuse in (True, True, False)]
    samplers = samplers[:1] * 3 if shared == "sampler" else samplers
    calls = [lambda i=i: [samplers[i].sample(1, i) for _ in range(3)] for i in range(3)]
    torch.testing.assert_close(in_threads(*calls), [call() for call in calls], rtol=0, atol=0)
    assert [type(module) for module in network.modules()] == kinds
    assert all(module.training for module in network.modules())


@pytest.mark.parametrize("pauses", [False, True])
def test_threads_share_a_graph(where, captures, pauses):  # noqa: F811
    meeting = threading.Barrier(2, timeout=PATIENCE)
    model = denoiser(SmallNet(3).to(where))
    wanted = [[dk.Sampler(model, 3, graph=False).sample(2, seed)] * 4 for seed in (0, 1)]
    sampler = dk.Sampler(model, 3)
    sampler.sample(2)
    sampler.after_step = (lambda x, t: meeting.wait() * 0 or None) if pauses else None

    def draw(seed):
        with dk.use_backend("reference" if where == "cpu" else "cuda"):
            return [sampler.sample(2, seed) for _ in range(4)]

    torch.testing.assert_close(in_threads(lambda: draw(0), lambda: draw(1)), wanted)
    assert len(captures) == 1


def test_a_module_stays_in_eval_mode_until_the_last_call_has_ended():
    model, modes = denoiser(SmallNet(3)), []
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def first():
        def pause(x, t):
            first_began.set()
            assert second_began.wait(PATIENCE)

        dk.Sampler(model, 1, after_step=pause).sample(1)
        first_ended.set()

    def second():
        def pause(x, t):
            second_began.set()
            assert first_ended.wait(PATIENCE)
            modes.append(model.net.training)

        assert first_began.wait(PATIENCE)
        dk.Sampler(model, 1, after_step=pause).sample(1)

    in_threads(first, second)
    assert modes == [False] and model.net.training


def test_after_step_may_call_its_own_sampler(where):  # noqa: F811
    sampler = dk.Sampler(denoiser(unet().to(where)), 2)
    wanted, inner = [sampler.sample(1, seed) for seed in (0, 1)], []

    def nest(x, t):
        sampler.after_step = None
        inner.append(sampler.sample(1, 1))

    sampler.after_step = nest
    torch.testing.assert_close([sampler.sample(1, 0), inner[0]], wanted)


def test_a_failed_call_gives_the_model_back():
    sampler = dk.Sampler(denoiser(unet("mish").train()), 1)
    with pytest.raises(TypeError):
        sampler.sample(1, cond={"unknown": 1})
    assert sampler.model.net.training and in_threads(lambda: sampler.sample(1))[0].isfinite().all()


@pytest.mark.gpu
def test_calls_on_two_streams_are_ordered():
    sampler = dk.Sampler(denoiser(unet().cuda()), 20)
    noises, found = torch.randn(6, 4, 3, 8, 8, device="cuda"), []
    wanted = [sampler(x_T) for x_T in noises]
    torch.cuda.synchronize()
    for x_T in noises:
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(sampler(x_T))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_sampler_that_has_run_can_be_copied(duplicate):
    sampler = dk.Sampler(dk.load(), 3)
    wanted = sampler.sample(1)
    twin = duplicate(sampler)
    sampler.model.net.conv_out.weight.data.zero_()
    assert torch.equal(twin.sample(1), wanted) and twin.options["solver"] == "tuned"


def test_a_copy_captures_its_own_graph(where, captures):  # noqa: F811
    sampler = dk.Sampler(denoiser(SmallNet(3).to(where)), 2)
    wanted = sampler.sample(1)
    assert torch.equal(pickle.loads(pickle.dumps(sampler)).sample(1), wanted) and len(captures) == 2
