import pytest
import torch

import dualkern as dk
from tests.helpers import SCHEDULE, SmallNet, assert_near, random_images

X_T = random_images()[1]


def small_model(net=None, **options):
    return dk.Denoiser(net or SmallNet(), SCHEDULE, shape=(3, 4, 8), **options)


@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_an_image_depends_on_the_seed_and_its_index_alone(eta):
    sampler = dk.Sampler(small_model(clip=2.0), 4, eta=eta)
    images = sampler.sample(10, seed=5, batch_size=4)
    assert_near(sampler.sample(10, seed=5, batch_size=1), images)
    assert_near(sampler.sample(3, seed=5), images[:3])
    assert len(torch.cat([images, sampler.sample(10, seed=6)]).unique(dim=0)) == 20


def test_conditioning_has_a_row_for_each_sample_or_one_for_all():
    sampler, labels = dk.Sampler(small_model(), 2), torch.arange(5.0)
    images = sampler.sample(5, batch_size=2, cond={"label": labels})
    assert_near(sampler.sample(5, cond={"label": labels[4:]})[4], images[4])
    with pytest.raises(ValueError, match="label must have 1 or 5 rows"):
        sampler.sample(5, cond={"label": labels[:2]})


def test_the_model_decides_the_default_clip():
    assert dk.Sampler(small_model(), 2)(X_T).abs().max() > 1
    assert dk.Sampler(small_model(clip=1.0), 2)(X_T).abs().max() == 1
    assert dk.Sampler(small_model(clip=1.0), 2, clip=None)(X_T).abs().max() > 1


def test_after_step_sees_each_timestep_and_can_edit():
    seen = []

    def paint(x, t):
        seen.append(t)
        return x.index_fill(3, torch.tensor(0), 0.25)

    before = X_T.clone()
    images = dk.Sampler(small_model(), timesteps=[500, 20], after_step=paint)(X_T)
    assert seen == [20, -1] and (images[..., 0] == 0.25).all() and torch.equal(X_T, before)


def test_dropout_is_off_while_sampling_and_modes_come_back():
    class Dropping(SmallNet):
        def forward(self, x, t):
            return torch.nn.functional.dropout(super().forward(x, t), training=self.training)

    model = small_model(Dropping())
    model.net.mix.eval()
    assert torch.equal(dk.Sampler(model, 2)(X_T), dk.Sampler(small_model(), 2)(X_T))
    assert model.net.training and not model.net.mix.training


def test_heads_and_sequences():
    net = SmallNet()

    def on_sequences(x, t):
        return dk.Heads(*net(x.mT[:, :, None], t)[:, :, 0].mT.split([3, 3, 1], -1))

    model = dk.Denoiser(on_sequences, SCHEDULE, channel_dim=-1)
    found = dk.Sampler(model, 3)(X_T.flatten(2).mT)
    assert_near(found.mT, dk.Sampler(small_model(net), 3)(X_T).flatten(2))


@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_a_bfloat16_network_sees_exact_timesteps_and_the_state_stays_float32(how):
    seen = []

    class Watched(SmallNet):
        def forward(self, x, t):
            seen.append((t[0].item(), t.dtype, (out := self.mix(x)).dtype))
            return out

    model = small_model(Watched()).to(torch.bfloat16 if how == "weights" else torch.float32)
    assert dk.Sampler(model, 1, "ddim", dtype=torch.bfloat16).sample(1).dtype == torch.float32
    assert seen == [(999, torch.int64, torch.bfloat16)]


def test_a_compiled_network_gives_the_same_images():
    model = small_model(clip=1.0)
    found = dk.Sampler(model, 3, compile=True).sample(3, batch_size=2)
    torch.testing.assert_close(found, dk.Sampler(model, 3).sample(3), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"solver": "euler"}, "solver must be"),
        ({"spacing": "karras"}, "spacing must be"),
        ({"solver": "dpmpp-2m", "eta": 0.5}, "eta is 0 for dpmpp-2m"),
        ({"timesteps": [5, 5]}, "strictly falling"),
        ({"timesteps": [1000]}, "timesteps must be"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"graph": True}, "graph=True needs a CUDA device"),
        ({"after_step": lambda x, t: x[:1]}, "after_step must return"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dk.Sampler(small_model(), **options)(X_T)


def test_bad_calls_are_named():
    with pytest.raises(ValueError, match="uncond is required"):
        dk.Sampler(small_model())(X_T, guidance=2.0)
    with pytest.raises(ValueError, match=r"2C\+1 channels"):
        dk.Sampler(small_model(SmallNet(3)))(X_T)
    with pytest.raises(ValueError, match="no shape"):
        dk.Sampler(dk.Denoiser(SmallNet(), SCHEDULE)).sample(1)
