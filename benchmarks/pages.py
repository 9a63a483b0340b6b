"""Generated blocks of the documentation.

A page holds the block called NAME between the markers `<!-- NAME -->` and `<!-- end -->`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class Table:
    """A Markdown table."""

    name: str
    header: list[str]
    rows: list[list[object]]

    def __str__(self) -> str:
        separator = ["---"] * len(self.header)
        rows = [self.header, separator, *self.rows]
        return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


@dataclass(frozen=True)
class CodeBlock:
    """The output of a command, as a fenced code block."""

    name: str
    text: str

    def __str__(self) -> str:
        return f"```\n{self.text.strip()}\n```"


def publish_block(block: Table | CodeBlock, root_directory: Path = ROOT_DIRECTORY) -> None:
    """Replace the text between the markers of `block`, which exactly one page must contain."""
    pattern = re.compile(rf"(?<=<!-- {block.name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    pages = [root_directory / "README.md", *root_directory.glob("docs/*.md")]
    matching_pages = [page for page in pages if pattern.search(page.read_text("utf-8"))]
    if len(matching_pages) != 1:
        raise ValueError(
            f"expected 1 page with the marker <!-- {block.name} -->, found {len(matching_pages)}"
        )
    page = matching_pages[0]
    text = pattern.sub(lambda _: f"\n{block}\n\n", page.read_text("utf-8"), count=1)
    page.write_text(text, "utf-8")
