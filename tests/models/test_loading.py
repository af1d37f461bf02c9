import json
import shutil

import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, PNDMScheduler, UNet2DModel

import dualkern as dk
from dualkern.diffusers import DualScheduler
from dualkern.models.pipeline_folder import read_pipeline, schedule_from_config
from dualkern.models.sources import BUNDLED
from tests.data.disks import full_disk


def tiny_unet(outputs=3):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    return UNet2DModel(
        8, 3, outputs, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks
    )


def write_pipeline(folder, scheduler, outputs=3):
    tiny_unet(outputs).save_pretrained(folder)
    scheduler.save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_diffusers_pipeline_gives_diffusers_images(tmp_path):
    pipeline = DDIMPipeline(tiny_unet(), DDIMScheduler())
    pipeline.save_pretrained(tmp_path)
    generator = torch.Generator()
    wanted = pipeline(2, generator.manual_seed(0), num_inference_steps=5, output_type="np").images
    x_T = torch.randn(2, 3, 8, 8, generator=generator.manual_seed(0))
    found = dk.Sampler(dk.load(tmp_path), 5, "ddim", "leading", clip_mode="keep")(x_T)
    assert abs((found / 2 + 0.5).permute(0, 2, 3, 1).numpy() - wanted).max() < 1e-3


@pytest.mark.parametrize(
    ("scheduler", "outputs", "prediction", "clip"),
    [
        (DDPMScheduler(), 3, "epsilon", 1.0),
        (DDPMScheduler(clip_sample_range=2.0), 7, "dual", 2.0),
        (DDIMScheduler(clip_sample=False, prediction_type="v_prediction"), 3, "v_prediction", None),
        (PNDMScheduler(), 3, "epsilon", None),
    ],
)
def test_the_config_decides_prediction_and_clip(tmp_path, scheduler, outputs, prediction, clip):
    model = dk.load(write_pipeline(tmp_path, scheduler, outputs))
    assert (model.prediction, model.clip, model.shape) == (prediction, clip, (3, 8, 8))


@pytest.mark.parametrize(
    "config",
    [
        {"num_train_timesteps": 200},
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
        {"beta_schedule": "squaredcos_cap_v2"},
        {"beta_schedule": "sigmoid"},
        {"trained_betas": [0.1, 0.3, 0.5]},
        {"rescale_betas_zero_snr": True},
    ],
    ids=str,
)
def test_a_schedule_means_what_diffusers_means(config):
    scheduler = DDPMScheduler(**config)
    found = schedule_from_config(dict(scheduler.config)).alphas_cumprod
    torch.testing.assert_close(found.float(), scheduler.alphas_cumprod, rtol=1e-4, atol=1e-8)


def test_a_bare_unet_opens_with_a_schedule(tmp_path):
    tiny_unet(6).save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="schedule="):
        dk.load(tmp_path)
    model = read_pipeline(tmp_path, schedule := dk.Schedule.cosine(50), "v_prediction")
    assert (model.schedule, model.prediction, model.clip) == (schedule, "v_prediction", None)
    assert model.learned_variance and read_pipeline(tmp_path, schedule).prediction == "epsilon"


def test_a_saved_dual_scheduler_reads_as_ddims(tmp_path):
    write_pipeline(tmp_path, DualScheduler(variance_type="learned_range"), 10)
    config = json.loads((path := tmp_path / "scheduler_config.json").read_text())
    path.write_text(json.dumps({name: x for name, x in config.items() if name != "clip_sample"}))
    model = dk.load(tmp_path)
    assert (model.prediction, model.learned_variance, model.clip) == ("dual", True, 1.0)


def test_what_would_be_sampled_wrongly_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only 'learned_range'"):
        dk.load(write_pipeline(tmp_path / "a", DDPMScheduler(variance_type="learned"), 6))
    with pytest.raises(ValueError, match=r"5 outputs.*one of 3, 6, 7, 10"):
        dk.load(write_pipeline(tmp_path / "e", DDPMScheduler(), 5))
    with pytest.raises(ValueError, match="thresholding"):
        dk.load(write_pipeline(tmp_path / "b", DDPMScheduler(thresholding=True)))
    latent = write_pipeline(tmp_path / "c", DDIMScheduler())
    (latent / "model_index.json").write_text('{"vqvae": ["diffusers", "VQModel"]}')
    with pytest.raises(ValueError, match="also needs its vqvae"):
        dk.load(latent)
    incomplete = write_pipeline(tmp_path / "d", DDIMScheduler())
    edit(incomplete / "config.json", num_class_embeds=10)
    with pytest.raises(ValueError, match="lack class_embedding"):
        dk.load(incomplete)


def test_pickled_weights_are_never_opened(tmp_path):
    tiny_unet().save_pretrained(tmp_path, safe_serialization=False)
    DDPMScheduler().save_pretrained(tmp_path)
    with pytest.raises(OSError, match="safetensors"):
        dk.load(tmp_path)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize(("variant", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_a_variant_opens_as_float32_unless_full_weights_are_there(
    variant, dtype, shard_size, tmp_path
):
    DDPMScheduler().save_pretrained(tmp_path)
    for net, name in ((tiny_unet().to(dtype), variant), (tiny_unet(), None)):
        net.save_pretrained(tmp_path, variant=name, max_shard_size=shard_size)
        loaded = dk.load(tmp_path).net
        assert type(loaded) is UNet2DModel
        torch.testing.assert_close(loaded.state_dict(), net.float().state_dict(), rtol=0, atol=0)


def test_a_variant_that_is_no_precision_is_named(tmp_path):
    tiny_unet().save_pretrained(tmp_path, variant="non_ema")
    with pytest.raises(FileNotFoundError, match=r"among diffusion_pytorch_model\.non_ema"):
        dk.load(tmp_path, dk.Schedule.linear())


def test_a_broken_set_of_shards_names_its_fault(tmp_path):
    def refused(message):
        with pytest.raises((OSError, ValueError), match=message):
            dk.load(tmp_path, dk.Schedule.linear())

    tiny_unet().save_pretrained(tmp_path, max_shard_size="20KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(second, first)
    refused(f"{first.name} lacks ")
    first.unlink()
    refused(f"{first.name} is missing")
    (index,) = tmp_path.glob("*.index.json")
    index.write_text("{}")
    refused(f"{index.name} cannot be used")
    index.unlink()
    refused("no index")


def test_a_model_opens_on_a_full_disk_and_a_failed_save_leaves_nothing(tmp_path):
    dk.load()  # imports what it needs, which may write
    with full_disk():
        model = dk.load()
        with pytest.raises(OSError, match="too large"):
            dk.save(model, tmp_path / "copy")
    assert model.shape == (1, 28, 28) and not list(tmp_path.iterdir())


def test_a_saved_model_comes_back_exactly_and_diffusers_opens_its_unet(tmp_path):
    model, folder = dk.Denoiser(tiny_unet(7), dk.Schedule.cosine(50), clip=1.5), tmp_path / "модель"
    dk.save(model, folder)
    loaded = dk.load(folder)
    assert (loaded.prediction, loaded.clip, loaded.shape) == ("dual", 1.5, (3, 8, 8))
    assert torch.equal(loaded.schedule.alphas_cumprod, model.schedule.alphas_cumprod)
    for net in (loaded.net, UNet2DModel.from_pretrained(folder, subfolder="unet")):
        assert all(map(torch.equal, net.parameters(), model.parameters()))
    with pytest.raises(FileExistsError):
        dk.save(model, folder)


def test_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(BUNDLED / "fashion-mnist", tmp_path / "model")
    edit(folder / "dualkern.json", format_version=2)
    with pytest.raises(ValueError, match="format version 2"):
        dk.load(folder)


def test_the_bundled_model_is_small_and_draws_objects_on_black():
    sizes = {
        name: sum(file.stat().st_size for file in (BUNDLED / name).rglob("*") if file.is_file())
        for name in ("fashion-mnist", "cifar10")
    }
    assert sizes["fashion-mnist"] <= 3e6 and sizes["cifar10"] <= 5e5  # the second is only adapters
    images = dk.Sampler(dk.load(), 10).sample(16)
    corners, centre = images[..., [0, 0, -1, -1], [0, -1, 0, -1]], images[..., 10:18, 10:18]
    assert corners.mean() < -0.95 and centre.mean() > -0.3 and centre.std(0).mean() > 0.25
