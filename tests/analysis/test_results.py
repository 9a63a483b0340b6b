from binexp.metric_specs import OUTCOME_METRICS
from binexp.records import get_split_scores


def test_recorded_outcome_metrics_are_declared(load_results):
    results = load_results("0.4.0/ledger.sqlite")

    recorded_metrics = {
        (split, name)
        for record in results.records_by_id.values()
        for scores in record.summary["outcomes"].values()
        for split, metrics in get_split_scores(scores).items()
        for name in metrics
    }

    assert ("test", "log_loss") in recorded_metrics
    for split, name in recorded_metrics:
        assert split in OUTCOME_METRICS[name].splits
