from sweep.api.result import create_trial_frame


def test_only_settings_with_equal_values_of_different_types_lose_their_numeric_dtype():
    frame = create_trial_frame([{"params.a": 1, "params.b": 0}, {"params.a": 1.0, "params.b": 0.5}])
    assert list(map(type, frame["params.a"])) == [int, float]
    assert frame["params.b"].dtype == float
