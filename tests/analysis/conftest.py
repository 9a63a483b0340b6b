import shutil
from pathlib import Path

import pytest

from binexp.analysis.results import RunResults
from binexp.ledger.database import Ledger

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture
def load_results(tmp_path):
    """Return a function that reads a copy of a ledger, given its path under tests/formats."""

    def load(relative_path):
        return RunResults(Ledger(Path(shutil.copy(FORMATS_DIRECTORY / relative_path, tmp_path))))

    return load
