import math

import pytest
from hypothesis import given, strategies as st

from prism_infer import Policy, Preset, PrismError
from prism_infer.policy.storage import save_preset, save_strength
from tiny import make_model, make_policy, make_tokenizer

CONFIG = make_policy().config.model_copy(update={"default_weights": {"a": 3, "b": 1}, "gamma": 0.2})
weights = st.fixed_dictionaries({"a": st.floats(0.01, 9), "b": st.floats(0, 9)})


@pytest.mark.parametrize(
    ("strength", "expected"), [(0, [0.9, 0.3]), (1, [0.3, 0.9]), (None, [0.3, 0.9]), (2.5, [-0.6, 1.8])]
)
def test_literal_values(strength, expected):
    assert CONFIG.coefficients({"a": 1, "b": 3}, strength=strength) == pytest.approx([*expected, -0.2])


@given(weights, st.floats(0, 100))
def test_coefficients_sum_to_one_and_the_default_weights_stay_put(weights, strength):
    assert math.fsum(CONFIG.coefficients(weights, strength=strength)) == pytest.approx(1)
    assert CONFIG.coefficients(strength=strength) == CONFIG.coefficients()


def test_at_strength_one_a_branch_of_weight_zero_is_still_skipped():
    assert CONFIG.coefficients({"a": 0, "b": 1})[0] == 0


def test_a_request_overrides_its_preset_which_overrides_the_policy(tmp_path):
    make_policy().save_pretrained(tmp_path)
    end = {"a": 1, "b": 0}
    save_preset(tmp_path, "mine", Preset(weights=end, gamma=0.05, strength=2))
    save_strength(tmp_path, 4)
    saved = Policy.from_pretrained(tmp_path, dtype="float32")
    replies = saved.generate(["hi"] * 3, [end, "mine", "mine"], strength=[None, None, 1], max_new_tokens=8)
    expected = make_policy().generate(["hi"] * 3, end, strength=[4, 2, None], max_new_tokens=8)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert len({reply.text for reply in replies}) == 3


@pytest.mark.parametrize("strength", [-1, 101, math.nan, "2", True])
def test_a_bad_strength_is_named(strength):
    with pytest.raises(PrismError, match="strength must be a number from 0 to 100"):
        CONFIG.coefficients(strength=strength)


def test_a_baseline_has_none():
    with pytest.raises(PrismError, match="cannot be steered"):
        Policy.from_model(make_model(), make_tokenizer()).generate(["hi"], strength=2)
