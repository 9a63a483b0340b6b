import pytest

from binexp.analysis.decision import choose_code
from binexp.analysis.grouping import RunSelection


# In this ledger, the best code keeps 81% on validation for its worse outcome.
@pytest.mark.parametrize(
    ("keep", "bit_count", "l1", "is_reached"),
    [(0.5, 128, 0, True), (0.8, 2048, 1e-4, True), (0.9, 2048, 1e-4, False)],
)
def test_choose_code_selects_shortest_sufficient_or_closest_code(
    load_results, keep, bit_count, l1, is_reached
):
    results = load_results("ledger-1.sqlite")
    (dataset,) = RunSelection(experiment="hashes").select_datasets(results)

    decision = choose_code(dataset, keep, results)

    assert decision.selected_run["hashes"] == bit_count
    assert decision.selected_run["l1"] == l1
    assert decision.is_reached is is_reached
