"""An error has its kind, cause and fix as fields, and a wrong argument is Python's own error."""

import os
import pickle

import numpy as np
import pytest

import tensorferry
from support import cli, processes
from support.conditions import damage
from support.saves import saved, tree
from tensorferry import CheckpointManager


def raised(function, *args, **kwargs):
    with pytest.raises(tensorferry.Error) as caught:
        function(*args, **kwargs)
    return caught.value


def test_the_fields_make_up_the_message_and_survive_a_pickle(tmp_path):
    error = raised(tensorferry.restore, saved(tmp_path / "a", 1), tree(0) | dict(more=np.ones(2)))
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (type(each), each.kind) == (tensorferry.MismatchError, "mismatch")
        assert "partial=True" in each.fix
        assert str(each) == f"{each.problem}\n\nfix: {each.fix}"
    assert str(tensorferry.Error("a", "b", "c")) == "a\n\nlikely cause: b\n\nfix: c"


def test_json_tells_the_kind(tmp_path):
    damage(saved(tmp_path / "damaged", 1), "flipped")
    (tmp_path / "loop").symlink_to("loop")
    for name, kind in dict(absent="invalid", damaged="damaged", loop="io").items():
        assert cli.report("inspect", tmp_path / name, "--digest", status=2)["kind"] == kind
        assert raised(tensorferry.restore, tmp_path / name).kind == kind


def fail_in_one(index, folder):
    os.chdir(folder)
    error = raised(tensorferry.load_state, tree(0) | (dict(more=np.ones(2)) if index else {}), state_path="a")
    return error.kind, "partial=True" in error.fix


def test_every_process_gets_the_fields(tmp_path):
    saved(tmp_path / "a", 1)
    assert processes.run(2, fail_in_one, tmp_path) == [("mismatch", True)] * 2


@pytest.mark.parametrize(
    ("call", "keywords", "kind"),
    [
        ("save", dict(threads=0), ValueError),
        ("save", dict(threads="2"), TypeError),
        ("save", dict(memory="much"), ValueError),
        ("save", dict(compress="gzip"), ValueError),
        ("save", dict(zarr=4), ValueError),
        ("save", dict(overwrite="no"), TypeError),
        ("save", dict(metadata=3), TypeError),
        ("save", dict(metadata=dict(a=object())), TypeError),
        ("save", dict(threads=2**40), ValueError),
        ("restore", dict(step=2**70), ValueError),
        ("restore", dict(step=np.array(1.0)), TypeError),
        ("restore", dict(step=np.array([1, 2])), TypeError),
        ("manager", dict(item="a/b"), ValueError),
        ("generate", dict(ids=["a"]), ValueError),
        ("restore", dict(step="newest"), TypeError),
        ("restore", dict(step=1.5), TypeError),
        ("restore", dict(config=3), TypeError),
        ("restore", dict(init=3), TypeError),
        ("load_state", dict(allow_changed="alpha"), TypeError),
        ("load_state", dict(allow_changed=["rank"]), ValueError),
        ("load_state", dict(iterator=iter([])), TypeError),
        ("load_state", dict(manager="run"), TypeError),
        ("manager", dict(max_to_keep=0), ValueError),
        ("manager", dict(local_directory=1), TypeError),
        ("convert", dict(to="gguf"), ValueError),
        ("convert", dict(dtype="int3"), ValueError),
        ("convert", dict(params_only="yes"), TypeError),
        ("convert", dict(lora_alpha=-1), ValueError),
        ("convert", dict(dryrun=False), TypeError),
        ("generate", dict(max_tokens=0), ValueError),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, call, keywords, kind):
    source, output = saved(tmp_path / "source", 1), tmp_path / "out"
    function, *arguments = dict(
        save=(tensorferry.save, output, tree(1)),
        restore=(tensorferry.restore, source),
        load_state=(tensorferry.load_state, tree(0)),
        manager=(CheckpointManager, output),
        convert=(tensorferry.convert, source, output),
        generate=(tensorferry.generate, source),
    )[call]
    with pytest.raises(kind, match=next(iter(keywords))) as caught:
        function(*arguments, **keywords)
    assert caught.type is kind
    assert not output.exists()


def test_numpys_numbers_serve_as_arguments(tmp_path):
    with CheckpointManager(tmp_path, max_to_keep=np.int64(1), threads=np.int32(1)) as manager:
        assert manager.save(np.int64(3), tree(1), force=np.True_)
