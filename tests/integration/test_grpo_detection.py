"""The policy rules on a real GRPO job."""

import pytest

lazy from examples.tiny_grpo import EvenDigitReward, create_trainer
lazy from watcher.callback import WatcherCallback


@pytest.mark.integration
@pytest.mark.slow
@pytest.mark.parametrize(("failure_reward", "kind"), [(None, "frozen"), (0.0, "reward_collapse")])
def test_failing_reward_function_is_detected(root, scanner, failure_reward, kind):
    pytest.importorskip("trl", reason="trl is not installed: see the trainer dependency group")
    reward_function = EvenDigitReward(fails_at=25, failure_reward=failure_reward)
    callbacks = [WatcherCallback()]

    create_trainer(root, reward_function, callbacks, max_steps=50, save_strategy="no").train()

    result = scanner.scan_run().detection
    assert result.training_type == "policy"
    assert result.reward == failure_reward
    assert {finding.kind: finding.onset_step for finding in result.findings} == {kind: 26}
