import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DiffusionPipeline

import dualkern as dk
from dualkern.diffusers import DualPipeline, DualScheduler
from tests.fused.networks import error, unet
from tests.helpers import SCHEDULE


def draw(pipe, **options):
    generators = [torch.Generator().manual_seed(i) for i in range(2)]
    return pipe(2, generators, num_inference_steps=4, output_type="pt", **options).images


@pytest.mark.parametrize("eta", [0.0, 0.5])
def test_it_draws_what_ddim_pipeline_does(eta, tmp_path):
    theirs = DDIMPipeline(unet(), DDIMScheduler())
    theirs.save_pretrained(tmp_path)
    ours = DualPipeline.from_pretrained(tmp_path)
    found = draw(ours, eta=eta, solver="ddim", spacing="leading", clip_mode="keep")
    assert isinstance(ours, DiffusionPipeline) and error(found, draw(theirs, eta=eta)) < 1e-4


def test_the_bundled_model_through_its_files(tmp_path):
    pipe = DualPipeline.from_pretrained("fashion-mnist").to("cpu")
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(DualPipeline.from_pretrained(tmp_path)), draw(pipe))
    (pictures,) = pipe(return_dict=False)
    assert [(picture.mode, picture.size) for picture in pictures] == [("L", (28, 28))]
    assert pipe(output_type="np").images.shape == (1, 28, 28, 1)
    assert pipe.to(torch.bfloat16).dtype is pipe.unet.dtype is torch.bfloat16
    assert draw(pipe).isfinite().all()
    assert list(pipe.components) == ["model"] and "DualPipeline" in repr(pipe)


def test_labels_by_name_or_index():
    options = {"clip": 1.0, "classes": "abcd", "null_class": True}
    pipe = DualPipeline(dk.Denoiser(unet("classes"), SCHEDULE, "epsilon", (3, 8, 8), **options))
    by_name = draw(pipe, class_labels="c", guidance_scale=2.0)
    assert torch.equal(by_name, draw(pipe, class_labels=torch.tensor([2, 2]), guidance_scale=2.0))
    assert not torch.equal(by_name, draw(pipe, class_labels=["c", "c"]))
    with pytest.raises(ValueError, match="one label, or 2"):
        draw(pipe, class_labels=[1, 2, 3])


def test_ddim_pipeline_replaces_the_scheduler_as_the_manual_warns():
    assert type(DDIMPipeline(unet(), DualScheduler()).scheduler) is DDIMScheduler
