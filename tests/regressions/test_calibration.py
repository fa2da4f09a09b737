import pytest

from benchmarks.calibration import GROUPS, rollout


def test_a_rank_test_fails_an_unchanged_rollout_that_the_verdict_passes():
    outcome = rollout(seed=2, effect="none", affected=0, rate=2)
    assert (outcome.called_at, outcome.last_verdict) == (None, "no_change")
    assert outcome.rank_test_called_at is not None


@pytest.mark.parametrize("effect", ["median", "p99"])
def test_a_slowdown_is_called_before_the_hour_is_over(effect):
    assert rollout(seed=0, effect=effect, affected=GROUPS, rate=10).last_verdict == "regression"
