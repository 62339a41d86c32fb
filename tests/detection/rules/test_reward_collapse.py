"""The rules of the kind `reward_collapse`."""

from tests.support.detection import (
    add_noise,
    get_only_finding,
    get_onsets,
    make_increasing_rewards,
    make_policy_rows,
    make_step_change,
)

REWARDS = make_increasing_rewards(40)


def test_finding_clears_after_reward_recovers():
    rows = make_policy_rows(REWARDS + add_noise([0.1] * 30 + [0.9] * 5))

    assert get_onsets(rows[:-5]) == {"reward_collapse": 205}
    assert get_onsets(rows) == {}


def test_row_before_constant_reward_is_invalid():
    rows = make_policy_rows(
        REWARDS + [0.0] * 20,
        reward_std=make_step_change(0.3, 0.0),
        zero_std_fraction=make_step_change(0.1, 1.0),
    )

    finding = get_only_finding(rows)

    assert finding.kind == "reward_collapse"
    assert finding.onset_step == 205
    assert finding.last_valid_step == 195
