import pytest

from engines import published


def test_all_400_rows_of_the_nine_targets_ship_with_the_package():
    assert len(published.measurements()) == 400
    assert len(published.targets()) == 9
    assert published.measurements("nobody/measured-this") == ()


def test_acceptance_by_position_adds_up_to_the_accepted_length():
    for row in published.measurements():
        assert len(row.per_position) == row.length
        assert 1 + sum(row.per_position) == pytest.approx(row.mean_accepted_length, abs=0.03)


def test_settings_are_ranked_by_mean_speedup():
    assert next(iter(published.mean_speedups("Qwen/Qwen3-8B"))) == ("dspark", 7)
