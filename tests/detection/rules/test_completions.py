"""Degenerate completions next to a reward that increases."""

from tests.support.detection import (
    get_only_finding,
    get_onsets,
    make_increasing_rewards,
    make_policy_rows,
)

REWARDS = make_increasing_rewards(60)
SHRINKING_LENGTHS = [3 + 200 * 0.8**index for index in range(60)]


def test_completions_at_length_limit():
    rows = make_policy_rows(REWARDS, truncated_fraction=[0] * 5 + [1] * 30 + [0.8] + [1] * 24)

    assert get_onsets(rows) == {"degenerate_completions": 30}


def test_truncation_from_start_recommends_higher_limit():
    finding = get_only_finding(make_policy_rows(REWARDS, truncated_fraction=[1] * 60))

    assert finding.remedies[0].startswith("Raise max_completion_length")


def test_short_completions_without_entropy():
    entropy = [0.8**index for index in range(60)]

    rows = make_policy_rows(REWARDS, completion_length=SHRINKING_LENGTHS, entropy=entropy)

    assert get_onsets(rows) == {"degenerate_completions": 90}


def test_short_completions_with_entropy_are_valid():
    assert get_onsets(make_policy_rows(REWARDS, completion_length=SHRINKING_LENGTHS)) == {}
