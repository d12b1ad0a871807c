"""Builds the site into `site/`. It fails on a broken link, or a public name with no entry."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from nbconvert import MarkdownExporter

import jaxops

ROOT = Path(__file__).parents[1]
STAGE = ROOT / "build" / "site"  # as in zensical.toml
PAGES = STAGE / "pages"


def _add_page(path: Path, text: str) -> None:
    """The pages keep the checkout's layout, so one link serves there and on the site."""
    (PAGES / path).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / path).write_text(re.sub(r"\.ipynb\)", ".md)", text))


def stage() -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES / "docs")
    shutil.copy(ROOT / "NOTICE", PAGES)
    stub = (ROOT / "jaxops" / "__init__.pyi").read_text()
    (STAGE / "jaxops.py").write_text(stub.replace("Example:", "Examples:"))  # mkdocstrings' word
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "jaxops/csrc/README.md"]:
        _add_page(page.relative_to(ROOT), page.read_text())
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        names = {"unique_key": notebook.stem}
        text, resources = MarkdownExporter().from_filename(str(notebook), names)
        _add_page(notebook.relative_to(ROOT).with_suffix(".md"), text)
        for name, image in resources["outputs"].items():
            (PAGES / "notebooks" / name).write_bytes(image)


def main() -> None:
    stage()
    build = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    subprocess.run(build, cwd=ROOT, check=True)
    reference = (ROOT / "site" / "docs" / "reference" / "index.html").read_text()
    if missing := [name for name in jaxops.__all__ if f'id="jaxops.{name}"' not in reference]:
        sys.exit(f"docs/reference.md has no entry for {', '.join(missing)}")


if __name__ == "__main__":
    main()
