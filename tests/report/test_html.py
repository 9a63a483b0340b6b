import base64
import re
from pathlib import Path

from binexp.analysis.results import MIN_SHORT_ID_LENGTH


def test_report_contains_sizes_rates_scores_and_glossary(
    run_cli, run_on_embedding, list_runs, embedding_frame
):
    run_on_embedding("--probe weak --hashes 16")
    run = list_runs()[-1]
    test_frame = embedding_frame[embedding_frame.split == "test"]
    # The test row count and glossary terms.
    expected = {"3,500", "BSS", "explained variance", "calibration ratio"}
    for outcome in ("y", "weak"):
        expected.add(f"{test_frame[outcome].mean():.2%}")
        expected.add(f"{run[f'kept.{outcome}']:.1%}")
        expected.add(f"{run[f'test_auc.{outcome}']:.4f}")
        expected.add(f"{run[f'test_log_loss.{outcome}']:.4f}")

    run_cli("report")

    element_texts = re.findall(r">([^<]+)<", Path("report.html").read_text())
    assert expected <= set(element_texts)
    # A storage row has the bytes per row, the gigabytes per 100 million rows, and the ratio.
    cell_texts = [text for text in element_texts if text.strip()]
    for expected_row in (["12", "1.2", "1.0x"], ["2", "0.2", "6.0x"]):
        ratio_index = cell_texts.index(expected_row[-1])
        assert cell_texts[ratio_index - 2 : ratio_index + 1] == expected_row


def test_report_selects_same_run_as_best_and_table(run_cli, run_on_embedding, read_json):
    run_on_embedding("--probe weak,rare --method lsh,distil --hashes 2,8,32 --seed 0,1")
    selected_ids = set()

    for keep in (0.2, 0.99):
        verdict = read_json(f"best --keep {keep}")[0]
        run_cli(f"report --keep {keep}")

        selected_ids.add(verdict["run"])
        short_id = verdict["run"][:MIN_SHORT_ID_LENGTH]
        for flags in ("", "--each", "--metric auc"):
            records = read_json(f"table --keep {keep} {flags}")
            assert [record["run"] for record in records if record["mark"]] == [short_id]
        page = Path("report.html").read_text()
        assert f"(run {short_id})" in page
        assert set(re.findall(r">(\w{6})</td><td[^>]*>\*<", page)) == {short_id}
        frontier_svg = base64.b64decode(re.search(r'base64,([^"]*)', page)[1]).decode()
        plot_text = " ".join(re.findall(r"<!-- (.*?) -->", frontier_svg))
        assert f"on validation: {verdict['options']} at {verdict['hashes']} bits" in plot_text
    assert len(selected_ids) == 2
