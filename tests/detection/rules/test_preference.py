"""Likelihood displacement."""

import pytest

from tests.support.detection import add_noise, evaluate_rows, make_ramp
from tests.support.files import make_rows


@pytest.mark.parametrize(
    ("log_probability", "chosen_reward", "margin", "loss", "expected"),
    [
        (-200, -10, 1, 0.64, ["critical"]),
        (-200, -10, 1, 0.52, ["warning"]),
        (-200, -10, 5, 0.64, ["warning"]),
        (-200, -10, 2, 0.2, ["warning"]),
        (-140, -4, 0.5, 0.64, ["warning"]),
        (-110, -1, 0.2, 0.58, []),
        (-200, 1, 1, 0.58, []),
    ],
)
def test_displacement_severity(log_probability, chosen_reward, margin, loss, expected):
    columns = {
        "logps/chosen": add_noise(make_ramp(-100, log_probability, 50), 3),
        "rewards/chosen": make_ramp(0, chosen_reward, 50),
        "rewards/margins": make_ramp(0, margin, 50),
    }

    findings = evaluate_rows(make_rows(make_ramp(0.69, loss, 50), **columns)).findings

    assert [finding.severity for finding in findings] == expected
