import pytest
import torch

from dualkern.evaluation import scores
from dualkern.evaluation.scores import covered, fid, kid, moments


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def test_the_fid_of_two_small_sets():
    assert fid(moments(column(0, 2)), moments(column(1, 5))) == pytest.approx(6)


def test_fid_with_fewer_samples_than_features():
    x = normal(5, 200)
    spread = float(x.T.cov().trace())
    assert fid(moments(x), moments(x)) == pytest.approx(0, abs=1e-3)
    wanted = float(x.mean(0).square().sum()) + spread
    assert fid(moments(2 * x), moments(x)) == pytest.approx(wanted, rel=1e-5)


def test_scores_agree_with_torch_fidelity(monkeypatch):
    pytest.importorskip("torch_fidelity")
    from torch_fidelity import metric_fid, metric_kid, metric_prc

    monkeypatch.setattr(scores, "BLOCK", 16)
    x, y = normal(50, 6) @ normal(6, 6, seed=1) / 2, normal(50, 6, seed=2) + 0.3
    statistics = map(metric_fid.fid_features_to_statistics, (x, y))
    (wanted,) = metric_fid.fid_statistics_to_metric(*statistics, verbose=False).values()
    assert fid(moments(x), moments(y)) == pytest.approx(wanted)
    wanted = metric_kid.kid_features_to_metric(
        x, y, kid_subsets=1, kid_subset_size=50, verbose=False
    )
    assert kid(x, y).value == pytest.approx(wanted["kernel_inception_distance_mean"])
    wanted = metric_prc.calculate_precision_recall_full(x, y)
    assert (covered(x, y), covered(y, x)) == pytest.approx(wanted)


def test_kids_errors_match_its_scatter():
    alone, paired = [], []
    for seed in range(200):
        x, real, extra = normal(3, 100, 8, seed=seed)
        alone.append(kid(x + 0.5, real))
        paired.append(alone[-1].minus(kid(x + 0.45 + 0.1 * extra, real)))
    for results in (alone, paired):
        values, errors = torch.tensor([(k.value, k.error) for k in results]).T
        assert float(errors.mean()) == pytest.approx(float(values.std()), rel=0.15)
    assert paired[0].error < alone[0].error / 3


def test_a_dropped_mode_costs_recall_and_not_precision():
    real, ours = column(0, 1, 2, 3, 100, 101, 102, 103), column(0.5, 1.5, 2.5, 3.5)
    assert (covered(ours, real), covered(real, ours)) == (1, 0.5)
