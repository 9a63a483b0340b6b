import inspect
import json
import re
import runpy
import shlex
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import binexp
from benchmarks.pages import Table, publish_block
from binexp.binarizers import BINARIZERS
from binexp.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(relative_path):
    """Return the (language, source) pairs of the page at `relative_path`, in order."""
    return CODE_BLOCK_PATTERN.findall((ROOT / relative_path).read_text("utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    prose = CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_broken_links(page):
    """Return the relative links in `page` whose file or anchor does not exist."""
    prose = CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))
    broken_links = []
    for link in re.findall(r"\]\((?!https?://)([^)]*)\)", prose):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def format_signature(name):
    """Return the signature of `binexp.<name>` without annotations and without `self`."""
    signature = inspect.signature(attrgetter(name)(binexp))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def test_option_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_options.py"))["render_page"]()

    assert (ROOT / "docs/options.md").read_text().strip() == page, "run `make docs`"


def test_every_command_is_documented():
    manual = (ROOT / "docs/cli.md").read_text()

    for command in app.registered_commands:
        assert f"binexp {command.name}" in manual


def test_readme_commands_run(run_cli, click_frame, labeled_vectors, list_runs):
    frame = click_frame.assign(ts=range(len(click_frame)), p_prod=0.3).drop(
        columns=["buy", "split"]
    )
    for name in ("clicks.csv", "new.csv"):
        frame.to_csv(name, index=False)
    frame.assign(buy=click_frame.buy).to_csv("log.csv", index=False)
    frame.to_parquet("rows.parquet")
    np.save("emb.npy", labeled_vectors[0].repeat(1, 4))
    script = "".join(source for _, source in read_code_blocks("README.md"))
    commands = re.findall(r"^binexp (.*)", script, re.MULTILINE)

    for command in commands:
        if "RUN" in command:
            command = command.replace("RUN", list_runs()[-1]["id"])
        first, *rest = shlex.split(command, comments=True)
        run_cli(first, *rest)

    assert len(commands) > 8
    assert len(pd.read_csv("scores.csv")) == len(click_frame)


def test_tutorial_runs_end_to_end(run_cli):
    namespace = {}
    verdicts = []

    for language, source in read_code_blocks("docs/tutorial.md"):
        if language == "python":
            exec(source, namespace)
        elif language == "yaml":
            Path("study.yaml").write_text(source)
        else:
            for line in source.splitlines():
                program, *arguments = shlex.split(line)
                assert program == "binexp"
                if "RUN" in arguments:
                    arguments[arguments.index("RUN")] = verdicts[-1]["run"]
                run_cli(*arguments)
                if arguments[0] == "best":
                    verdicts.append(json.loads(run_cli(*arguments, "--format", "json").stdout)[0])

    click_verdict, search_verdict = verdicts
    assert click_verdict["answer"] == "confirmed"
    assert search_verdict["answer"] == "confirmed"
    scores = pd.read_csv("scores.csv")
    assert list(scores.columns) == ["ts", "click", "buy"]
    assert len(scores) == len(pd.read_csv("new.csv"))
    assert np.load("codes.npy").shape == (len(scores), click_verdict["bytes"])
    differences = np.load("queries.npy")[:, None] - np.load("base.npy")
    true_neighbors = np.linalg.norm(differences, axis=2).argsort(axis=1)[:, :10]
    is_retrieved = true_neighbors[:, :, None] == namespace["neighbor_indices"][:, None]
    assert is_retrieved.any(axis=2).mean() > 0.8  # `--keep 0.9`, less the noise of 10 queries
    assert namespace["faiss_index"].ntotal == len(np.load("base.npy"))


def test_experiment_file_example_is_valid(run_cli, click_frame):
    Path("study.yaml").write_text(dict(read_code_blocks("docs/cli.md"))["yaml"])
    click_frame.to_csv("clicks.csv", index=False)

    result = run_cli("sweep study.yaml --dry-run")

    assert result.stdout.startswith("12 runs")  # 3 seeds x (3 codes + the baseline)


def test_python_page_documents_every_signature_and_parameter():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    names = [name for name in binexp.__all__ if name not in ("Bundle", "InputError")]
    names += ["BinaryCoder.fit", "BinaryCoder.transform"]
    names += [
        f"Bundle.{name}"
        for name, _ in inspect.getmembers(binexp.Bundle, inspect.isfunction)
        if not name.startswith("_")
    ]
    sections = [" ".join(section.split()) for section in page.split("\n## ")]

    for name in names:
        signature = format_signature(name)
        section = next((section for section in sections if signature in section), None)
        assert section is not None, signature
        for parameter in inspect.signature(attrgetter(name)(binexp)).parameters.keys() - {"self"}:
            assert re.search(rf"`\**{parameter}`", section), (name, parameter)


@pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n```sh\n# comment\n```\n"
        "[a](#a-title) [b](page.md) [c](https://example.org) [d](absent.md) [e](page.md#comment)"
    )

    assert find_broken_links(page) == ["absent.md", "page.md#comment"]


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")

    for page in ROOT.glob("docs/*.md"):
        assert f"](docs/{page.name})" in readme


def test_publish_replaces_only_named_table(tmp_path):
    page = "A\n<!-- one -->\n{}<!-- end -->\nB\n<!-- two -->\nold\n<!-- end -->\n"
    (tmp_path / "README.md").write_text(page.format(""))

    publish_block(Table("one", ["x"], [[r"\1"]]), tmp_path)

    assert (tmp_path / "README.md").read_text() == page.format("\n| x |\n| --- |\n| \\1 |\n\n")


@pytest.mark.usefixtures("click_frame")
def test_documented_custom_method_runs(run_cli, list_runs, monkeypatch):
    example = (ROOT / "docs/methods.md").read_text().split("```python")[1].split("```")[0]
    Path("sparse_example.py").write_text(example)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(BINARIZERS, "sparse", import_module("sparse_example").Sparse)

    run_cli("run --data log.csv --target click --method sparse --set sparse.density=0.1,0.5")

    assert [(r["sparse.density"], r["kept"] > 0.8) for r in list_runs()[1:]] == [
        (0.1, True),
        (0.5, True),
    ]


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "experiments").glob("*.yaml")])
@pytest.mark.usefixtures("click_frame")
def test_bundled_experiments_plan_on_user_data(count_planned_tasks, name):
    tasks = count_planned_tasks("sweep --data log.csv --target click", ROOT / "experiments" / name)

    encoder_count, _ = tasks["encoder"]
    head_count, _ = tasks.get("heads", (0, 0))
    baseline_count, _ = tasks["baseline"]
    if Path(name).stem in ("ctr", "hashes", "holdout", "methods", "retrieval"):
        assert encoder_count == 1
        assert head_count > 3
    assert head_count + baseline_count > 4
