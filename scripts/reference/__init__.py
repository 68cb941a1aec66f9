"""Generates the reference pages docs/cli.md and docs/api.md. `make reference` runs it."""

from pathlib import Path

from .commands import command_page
from .package import package_page

ROOT = Path(__file__).parents[2]
NOTICE = "<!-- `make reference` generates this page from {}. Edit that, and not this file. -->\n\n"


def generated_pages(program: Path) -> dict[Path, str]:
    """Returns the text that each page should have. `program` is a build of the command-line program."""
    return {
        ROOT / "docs/cli.md": NOTICE.format("src/cli/flags.cc") + command_page(program),
        ROOT / "docs/api.md": NOTICE.format("python/tensorferry") + package_page(ROOT / "python"),
    }
