"""The guide for an existing Orbax script."""

from support import cli, pages
from support.guides import FOLDER, Reader


def test_a_script_goes_from_orbax_to_tensorferry_and_back(tmp_path):
    reader = Reader(tmp_path)
    reader.follow("orbax-script.md")
    run = reader.folder / "run"
    assert not (run / "100/default/tensorferry.json").exists()
    assert (run / "300/default/tensorferry.json").exists()

    script, addition = (
        each for each in pages.blocks(FOLDER / "orbax-script.md") if each.language == "python"
    )
    (reader.folder / "edited.py").write_text(addition.text + script.text)
    assert "started at step 300, and w is now 400" in reader.run("python edited.py 400")
    assert (run / "400/default/tensorferry.json").exists()
    cli.run("check", run)
