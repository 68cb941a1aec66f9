"""Writes the generated pages, using the program in build/."""

from . import ROOT, generated_pages

for page, text in generated_pages(ROOT / "build/tensorferry").items():
    page.write_text(text)
