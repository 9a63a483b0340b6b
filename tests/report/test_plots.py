import re
from pathlib import Path


def test_plots_and_report_escape_user_text(run_cli, click_frame):
    target = r"<script>$\x$"  # markup in HTML, and an invalid formula in matplotlib
    click_frame.rename(columns={"click": target}).to_csv("log.csv", index=False)
    command = "run --data log.csv --method lsh,ste --hashes 4,16 --retrieval --set ste.epochs=2"
    run_cli(command, "--target", target)

    for kind in ("frontier", "curves", "reliability", "level", "recall"):
        run_cli(f"plot {kind}")
        assert Path(f"{kind}.png").read_bytes().startswith(b"\x89PNG")
    run_cli("plot --mean -o mean.pdf")
    run_cli("report --keep 0.5")

    assert Path("mean.pdf").read_bytes().startswith(b"%PDF")
    page = Path("report.html").read_text()
    assert page.count("<img") == 5
    assert "confirmed: " in page
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert "nothing to draw" in run_cli("plot level --where method=lsh", status=2).stderr
    assert "must end in" in run_cli("plot -o ledger.sqlite", status=2).stderr
