import jax
import numpy as np
import pytest
from scipy import stats

from coaching_jax.core.draws import mixup_shares, whole_numbers


@pytest.mark.parametrize(("lowest", "highest"), [(-4, 4), (0, 31), (1, 10), (7, 7), (0, 1022)])
def test_whole_numbers_are_equally_likely_and_stay_in_their_range(lowest, highest):
    count = highest - lowest + 1
    evenly_spread = np.float32((np.arange(3 * count) + 0.5) / (3 * count))
    assert whole_numbers(evenly_spread, lowest, highest).tolist() == np.arange(lowest, highest + 1).repeat(3).tolist()
    extremes = np.float32([0, 1 - 2**-23])  # of `jax.random.uniform`
    assert whole_numbers(extremes, lowest, highest).tolist() == [lowest, highest]


@pytest.mark.parametrize("alpha", [0.001, 0.2, 0.75, 1, 8, 500])
def test_mixups_shares_follow_the_beta_distribution(alpha):
    shares = np.asarray(mixup_shares(jax.random.key(0), alpha, 100_000))
    assert ((shares >= 0) & (shares <= 1)).all()
    levels = np.linspace(0.01, 0.99, 99)
    below = (shares <= levels[:, None]).mean(axis=1)
    np.testing.assert_allclose(below, stats.beta(alpha, alpha).cdf(levels), atol=0.006)
