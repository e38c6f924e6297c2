"""More of PPO on the toy, whose optimum is known."""

import pytest

from tests.toy import optimum, probabilities, total_variation, toy, trained


@pytest.mark.wide
def test_ppo_reaches_the_optimum_with_a_separate_critic_and_groups():
    found = trained(critic={"model": "separate"}, group_size=4, update_epochs=2)
    assert total_variation(found, optimum()) < 0.03


def test_scaling_rewards_and_beta_together_trains_the_same_policy():
    plain, scaled = (trained(scale, iterations=20) for scale in (1, 100))
    print(f"total variation between them {total_variation(plain, scaled):.1e}")
    assert total_variation(plain, probabilities(toy()[0])) > 0.1
    assert total_variation(plain, scaled) < 1e-3
