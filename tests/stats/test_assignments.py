from functools import partial

import pytest
import torch
from torch.nn.functional import normalize, one_hot

from aggbench.stats import kmeans, sinkhorn

_generator = torch.Generator().manual_seed(0)
SCORES = torch.rand(40, 6, generator=_generator) * 2 - 1
FEATURES = torch.randn(200, 8, generator=_generator) * torch.rand(200, 1, generator=_generator)


def plain_sinkhorn(scores, epsilon, iterations):
    shares = (scores.double() / epsilon).exp()
    for _ in range(iterations):
        shares /= shares.sum(0)
        shares /= shares.sum(1, keepdim=True)
    return shares


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.float64, 1e-13)])
def test_sinkhorn_is_that_of_one_process(split, dtype, tolerance):
    expected = plain_sinkhorn(SCORES, 0.05, 3)
    shares = torch.cat(split(partial(sinkhorn, dtype=dtype), SCORES))
    assert shares.dtype == (dtype or torch.float32)
    assert (shares - expected).abs().max() < tolerance
    hard = torch.cat(split(partial(sinkhorn, hard=True, dtype=dtype), SCORES))
    assert hard.tolist() == one_hot(expected.argmax(1), 6).tolist()


def test_sinkhorn_on_extreme_scores(split):
    infinite, forbidden = SCORES.clone(), SCORES.clone()
    infinite[:3, 0], infinite[4], infinite[5], infinite[6, 1] = (
        torch.inf,
        -torch.inf,
        torch.inf,
        3e38,
    )
    forbidden[:, 2] = forbidden[7, 0] = -torch.inf
    for scores in (100 * SCORES.sign(), (6e4 * SCORES).half(), infinite, forbidden):
        shares = torch.cat(split(sinkhorn, scores))
        assert torch.allclose(shares.sum(1), torch.ones(40))
    assert not shares[forbidden.isinf()].any()
    signs = torch.cat(split(sinkhorn, 100 * SCORES.abs().sign() * SCORES.sign()))
    assert torch.allclose(signs.double(), plain_sinkhorn(SCORES.sign(), 1 / 300, 3), atol=1e-4)
    forbidden[-1, 0] = torch.nan
    assert torch.cat(split(partial(sinkhorn, hard=True), forbidden)).isnan().all()


def plain_kmeans(features, centroids, iterations):
    features, centroids = normalize(features.double()), centroids.double()
    for _ in range(iterations):
        nearest = (features @ centroids.T).argmax(1)
        centroids = normalize(one_hot(nearest, len(centroids)).double().T @ features)
    return centroids, (features @ centroids.T).argmax(1)


def test_kmeans_is_that_of_one_process(split):
    start, _ = kmeans(FEATURES, 7, iterations=0, seed=3)
    assert torch.allclose((start @ normalize(FEATURES).T).amax(1), torch.ones(7))
    expected, clusters = plain_kmeans(FEATURES, start, 10)
    for centroids, assignments in split(partial(kmeans, k=7, seed=3), FEATURES):
        assert torch.allclose(centroids.double(), expected, atol=1e-6)
        assert torch.equal(assignments, clusters)

    # Shuffled, with gaps in the indices, and with some samples held twice.
    order = torch.randperm(200, generator=_generator)[torch.arange(230) % 200]

    def work(features, indices):
        return kmeans(features, [2, 7], indices=indices, seed=3, size=401)

    for centroids, assignments in split(work, FEATURES[order], 2 * order):
        assert [len(each) for each in centroids] == [2, 7]
        assert torch.equal(assignments[1, :400:2], clusters)
        assert (
            assignments[:, 1::2].unique().tolist()
            == assignments[:, 400].unique().tolist()
            == [-100]
        )


def test_kmeans_with_empty_clusters_and_zero_features(split):
    features = torch.cat([torch.ones(6, 4), torch.zeros(4, 4)]).half()
    for centroids, assignments in split(partial(kmeans, k=10), features):
        assert torch.allclose(centroids.norm(dim=1), torch.ones(10))
        assert len(assignments[:6].unique()) == 1


def test_every_rank_refuses_what_is_wrong_on_one(split):
    def work(features):
        with pytest.raises(ValueError, match="201 clusters of the 200 samples"):
            kmeans(features.nan_to_num(), [3, 201])
        with pytest.raises(ValueError, match="infinite or NaN"):
            kmeans(features, 3)
        return True

    with_nan = FEATURES.clone()
    with_nan[-1, 0] = torch.nan
    assert all(split(work, with_nan))
