"""The lossless `float` control and the default head options, which make `kept` measure the code."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import binexp
from binexp.binarizers import BINARIZERS

RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=3"


@pytest.fixture
def nonlinear_data():
    """Vectors far from the origin, with one linear outcome and a nonlinear one of every kind."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(4_000, 8))
    labels = pd.DataFrame(
        {
            "y": (rng.random(len(z)) < expit(3 * z[:, 0] * z[:, 1])).astype(int),
            "linear": (rng.random(len(z)) < expit(2 * z[:, 2] - 2)).astype(int),
            "amount": 50 + 3 * z[:, 3] ** 2 + rng.normal(size=len(z)),
            "kind": np.array(list("abc"))[np.abs(z[:, 4:7]).argmax(axis=1)],
        }
    )
    return (100 + z).astype(np.float32), labels


def test_control_is_lossless_for_every_outcome_of_table(run_cli, list_runs, click_frame):
    site_numbers = click_frame.site.str[1].astype(int)
    noise = np.random.default_rng(0).normal(size=len(click_frame))
    click_frame["spend"] = site_numbers + noise
    click_frame["tier"] = np.digitize(site_numbers - noise, [1.5, 3.5])
    click_frame.to_csv("log.csv", index=False)
    outcome_flags = "--target click --also-target spend --probe buy,tier"

    run_cli(f"run --data log.csv {outcome_flags} --method float --hashes 8,64 --retrieval")

    baseline_run, control_run = list_runs()
    assert control_run["hashes"] == 32 * control_run["encoder.width"]
    for outcome in ("click", "buy", "spend", "tier"):
        assert control_run[f"kept.{outcome}"] == pytest.approx(1, abs=1e-3), outcome
    assert control_run["recall_10_at_10"] == baseline_run["recall_10_at_10"]
    assert control_run["explained_variance"] == 1
    assert "--hashes" not in run_cli("show", control_run["id"]).stdout.splitlines()[-1]


def test_control_is_lossless_with_mlp_baseline(nonlinear_data):
    vectors, labels = nonlinear_data
    options = {"target": "y", "probe": ["linear", "amount", "kind"], "retrieval": False}

    runs = binexp.run(vectors, labels=labels, method=["float", "lsh"], **options)
    linear_runs = binexp.run(vectors, labels=labels, method="float", hidden=0, **options)

    baseline_run, control_run, code_run = runs.to_dict("records")
    assert baseline_run["test_bss"] > 0.3
    for outcome in labels:
        assert control_run[f"kept.{outcome}"] == pytest.approx(1, abs=1e-3), outcome
    assert code_run["kept"] > 0.7
    assert linear_runs.kept.iloc[-1] < 0.05
    assert code_run["live_bits.linear"] == 128, "a linear baseline must yield a linear head"


def test_control_is_lossless_with_more_dimensions_than_rows():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(600, 3))
    vectors = z @ rng.normal(size=(3, 500)) + 0.3 * rng.normal(size=(600, 500))

    runs = binexp.run(vectors, labels=z[:, 0] * z[:, 1], method="float", retrieval=False)

    assert runs.test_bss[0] > 0.5
    assert runs.kept[1] == pytest.approx(1, abs=1e-3)
    assert runs.explained_variance.isna().all()


def test_control_without_bias_equals_regression_through_origin():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(3_000, 4)) + np.array([3, 0, 1, 0])).astype(np.float32)
    y = vectors @ [1, 2, 0, 0] + rng.normal(size=len(vectors))

    run = binexp.run(vectors, labels=y, method="float", bias=False, retrieval=False).iloc[-1]
    binexp.export(run.id, "model")
    actual = binexp.load_bundle("model").predict(vectors).y

    # Without a bias, the intercept of a numeric head is fixed at the training mean.
    oracle = LinearRegression(fit_intercept=False).fit(vectors, y - y.mean())
    assert r2_score(oracle.predict(vectors) + y.mean(), actual) > 0.995


@pytest.mark.parametrize(
    ("flags", "control_count"),
    [
        ("", 0),
        ("--teacher labels --l1 0,1e-3", 1),
        ("--holdout 0.3", 1),
        ("--baseline p --teacher dense,labels", 2),
        ("--hidden 4", 1),
        ("--objective prototypes", 1),
    ],
)
def test_control_is_recorded_only_if_it_can_differ_from_baseline(
    run_cli, list_runs, click_frame, flags, control_count
):
    click_frame["p"] = expit(click_frame.site.str[1].astype(int) - 3.5)
    click_frame.to_csv("log.csv", index=False)

    run_cli(f"{RUN_COMMAND} --hashes 8,16 {flags}")

    control_runs = list_runs("--where", "method = float")
    table_records = json.loads(run_cli("table --format json --where hashes=16").stdout)
    assert [run["l1"] for run in control_runs] == [0] * control_count
    assert sum(record["options"].startswith("float") for record in table_records) == control_count


@pytest.mark.usefixtures("click_frame")
def test_default_teacher_is_same_for_every_method(run_cli, monkeypatch):
    planned_runs = []

    def record_plan(plan):
        planned_runs.extend(plan.runs)
        return []

    monkeypatch.setattr("binexp.cli.execution.summarize_plan", record_plan)

    run_cli(f"{RUN_COMMAND} --dry-run --method", ",".join(BINARIZERS))

    _, *code_runs = planned_runs
    assert [run.options["teacher"] for run in code_runs] == ["dense"] * len(BINARIZERS)
