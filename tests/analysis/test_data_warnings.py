def test_small_sample_and_base_rate_drift_are_reported(run_cli, click_frame):
    is_test_positive = (click_frame.split == "test") & (click_frame.click == 1)
    click_frame.loc[click_frame.index[is_test_positive][12:], "click"] = 0
    click_frame.to_csv("log.csv", index=False)

    output = run_cli("run --data log.csv --target click --probe buy --set encoder.epochs=4").stdout

    assert "No confidence interval: too little data." in output
    assert "click has 12 positives in test; ranking runs needs at least 30." in output
    assert "The base rate of click drifts" in output
    assert "buy drifts" not in output
