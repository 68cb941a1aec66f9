"""The commit beside other writers, on a disk and on file systems that lack locks or renames."""

import contextlib
import subprocess
import time

import pytest

from support import cli, crafted
from support.saves import contents, names, saved, value_at

each_file_system = pytest.mark.parametrize("kind", ["disk", "nfs", "gcsfuse"])
each_output = pytest.mark.parametrize(
    ("name", "to"), [("out", "orbax"), ("out", "safetensors"), ("out.safetensors", "safetensors")]
)


@pytest.fixture
def held(mounted, tmp_path_factory):
    """held(kind, *words) is a conversion that has written its weights, and goes on when the block ends."""

    @contextlib.contextmanager
    def conversion(kind, *words):
        signal, gate = (tmp_path_factory.mktemp("hold") / name for name in ("signal", "gate"))
        under = mounted(kind, FS_WATCHED="tensorferry.json", FS_SIGNAL=signal, FS_GATE=gate)
        command = [*under, cli.PROGRAM, "convert", *words]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
        ) as process:
            try:
                while not signal.exists():
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.005)
                yield process
            finally:
                gate.touch()
                process.said = process.stderr.read()

    return conversion


@pytest.fixture
def sources(tmp_path_factory):
    return {value: saved(tmp_path_factory.mktemp("source") / "tree", value) for value in (1, 2, 3)}


@each_file_system
@each_output
@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_writers_exactly_one_succeeds(held, mounted, sources, tmp_path, kind, name, to, overwrite):
    flags = ("--to", to, *["--overwrite"] * overwrite)
    if overwrite:
        cli.run("convert", sources[3], tmp_path / name, "--to", to, under=mounted(kind))
    with held(kind, sources[1], tmp_path / name, *flags) as first:
        second = cli.run("convert", sources[2], tmp_path / name, *flags, under=mounted(kind), status=None)
    # A lock keeps the second one out. Without one, it takes over.
    winner, loser_said = (1, second.stderr) if kind == "disk" else (2, first.said)
    assert (first.returncode, second.returncode) == ((0, 2) if winner == 1 else (2, 0))
    assert "another process is writing" in loser_said
    assert value_at(tmp_path / name) == winner
    assert cli.report("check", tmp_path / name)["notes"] == []
    assert not list(tmp_path.rglob("*-tmp*"))


@each_file_system
@each_output
@pytest.mark.parametrize("overwrite", [False, True])
def test_what_appears_meanwhile_is_kept(held, mounted, sources, tmp_path, kind, name, to, overwrite):
    if overwrite:
        cli.run("convert", sources[3], tmp_path / name, "--to", to, under=mounted(kind))
    with held(kind, sources[1], tmp_path / name, "--to", to, *["--overwrite"] * overwrite) as conversion:
        crafted.write(tmp_path, {name if name.endswith(".safetensors") else "out/notes/today.txt": b"mine"})
        before = {path: data for path, data in contents(tmp_path).items() if "-tmp" not in path}
    assert conversion.returncode == 2
    assert "since the destination was checked" in conversion.said
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["manifest.ocdbt", "tensorferry.json", "/d/"])
def test_a_write_that_fails_at_its_close_fails_the_commit(mounted, sources, tmp_path, file):
    under = mounted(FS_CLOSE_FAILS=file)
    assert "Stale file handle" in cli.error(
        "convert", sources[1], tmp_path / "out", "--to", "orbax", under=under
    )
    assert names(tmp_path) == []


def test_a_mount_that_renames_nothing_is_refused_before_any_work(mounted, sources, tmp_path):
    under = mounted(FS_NO_RENAMES=1, FS_WATCHED="/d/", FS_SIGNAL=tmp_path / "written")
    assert "gs://" in cli.error("convert", sources[1], tmp_path / "out", "--to", "orbax", under=under)
    assert names(tmp_path) == []


def test_a_mounted_bucket_gets_one_sync_for_each_shard(mounted, midsize, tmp_path):
    under = mounted("gcsfuse", FS_WATCHED="model.safetensors", FS_SIGNAL=tmp_path / "syncs")
    cli.run(
        "convert", midsize, tmp_path / "out", "--to", "hf", "--dtype", "float32", "--threads", 1, under=under
    )
    assert (tmp_path / "syncs").read_text() == "."
    assert cli.report("diff", midsize, tmp_path / "out", "--atol", 0)["equal"]


def test_a_folder_of_a_container_image_is_replaced_file_by_file(mounted, sources, tmp_path):
    output = saved(tmp_path / "out", 3)
    cli.run(
        "convert",
        sources[1],
        output,
        "--to",
        "safetensors",
        "--overwrite",
        under=mounted(FS_FIXED_FOLDER=output),
    )
    assert value_at(output) == 1
    assert sorted(contents(tmp_path)) == ["out/model.safetensors", "out/tensorferry.json"]


def test_the_working_folder_is_replaced_too(sources, tmp_path):
    for value in (1, 2):
        cli.run("convert", sources[value], ".", "--to", "orbax", "--overwrite", cwd=tmp_path)
        assert value_at(tmp_path) == value
    assert not list(tmp_path.rglob("*-tmp*"))


@pytest.mark.parametrize(("kind", "last", "value"), [("nfs", "out", 3), ("gcsfuse", "out/_METADATA", 1)])
def test_a_cut_during_the_switch_is_undone_or_completed_by_the_next_run(
    mounted, sources, tmp_path, kind, last, value
):
    output = saved(tmp_path / "out", 3)
    command = ("convert", sources[1], output, "--to", "orbax")
    cli.run(*command, "--overwrite", under=mounted(kind, FS_DIES_MOVING_TO=tmp_path / last), status=9)
    cli.error("inspect", output)
    assert "add --overwrite" in cli.error(*command, under=mounted(kind))
    assert value_at(output) == value
    assert not list(tmp_path.rglob("*-tmp*"))


def test_what_orbax_is_writing_under_the_temporary_name_stays(sources, tmp_path):
    crafted.write(tmp_path, {"out.orbax-checkpoint-tmp/d/0": b"theirs"})
    cli.convert(sources[1], tmp_path / "out", "--to", "orbax")
    assert contents(tmp_path / "out.orbax-checkpoint-tmp") == {"d/0": b"theirs"}
