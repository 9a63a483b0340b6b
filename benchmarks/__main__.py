"""Run the benchmark parts named in the arguments, and rewrite their blocks in the documentation.

With no arguments, run the parts on synthetic data, and those on public data if `data/` exists.
"""

import contextlib
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.pages import ROOT_DIRECTORY, publish_block

# Each value names a function that takes a scratch directory and yields blocks. It is imported on
# demand, because a child process's peak RSS is at least its parent's RSS at the fork.
SYNTHETIC_DATA_PARTS = {
    "headline": "benchmarks.yardstick_comparison:measure_headline",
    "commands": "benchmarks.latency:measure_commands",
    "calls": "benchmarks.latency:measure_calls",
    "stages": "benchmarks.latency:measure_stages",
    "scale": "benchmarks.scale:measure_scale",
    "sharing": "benchmarks.scale:measure_sharing",
    "intervals": "benchmarks.intervals:measure_coverage",
    "probes": "benchmarks.heads:measure_probes",
}
PUBLIC_DATA_PARTS = {
    "skill": "benchmarks.yardstick_comparison:measure_skill",
    "methods": "benchmarks.methods:measure_methods",
    "encoder": "benchmarks.catboost_comparison:measure_encoder",
    "holdout": "benchmarks.heads:measure_holdout",
    "embedders": "benchmarks.encoder_options:measure_embedders",
    "scarf": "benchmarks.encoder_options:measure_scarf",
    "prototypes": "benchmarks.encoder_options:measure_prototypes",
}
REFERENCE_PARTS = {"reference": "benchmarks.reference:tabulate_reference_ledger"}
PARTS = SYNTHETIC_DATA_PARTS | PUBLIC_DATA_PARTS | REFERENCE_PARTS


def list_default_parts() -> list[str]:
    if DATA_DIRECTORY.exists():
        return [*SYNTHETIC_DATA_PARTS, *PUBLIC_DATA_PARTS]
    return list(SYNTHETIC_DATA_PARTS)


def run_part(name: str) -> None:
    generate_blocks = pkgutil.resolve_name(PARTS[name])
    # Data paths in the experiment files are relative to the repository root.
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(ROOT_DIRECTORY):
        for block in generate_blocks(Path(scratch_directory)):
            print(block, end="\n\n", flush=True)
            publish_block(block)


def main() -> None:
    part_names = sys.argv[1:] or list_default_parts()
    for name in part_names:
        if name not in PARTS:
            raise SystemExit(f"unknown benchmark part {name!r}; choose from {', '.join(PARTS)}")
    for name in part_names:
        run_part(name)


if __name__ == "__main__":
    main()
