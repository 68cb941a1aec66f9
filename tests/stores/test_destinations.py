"""A destination is judged as the place that it resolves to, and is never anything that the command reads."""

import json
import os
import shutil

import numpy as np
import pytest

import tensorferry
from support import cli, crafted
from support.saves import contents, names, save_steps, saved, tree, value_at
from support.weights import read_weights, write_weights


def assert_refused(folder, *command, said):
    before = contents(folder)
    assert said in cli.error("convert", *command, cwd=folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "path", ["exp/absent/..", "absent/../exp", "absent/../link", "exp/logs/../absent/.."]
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_path_through_an_absent_folder_is_judged_where_it_ends(tmp_path, path, overwrite):
    crafted.write(tmp_path, {"exp/logs/results.csv": b"mine"})
    (tmp_path / "link").symlink_to("exp")
    with pytest.raises(tensorferry.Error, match="it holds logs"):
        tensorferry.save(f"{tmp_path}/{path}", tree(1), overwrite=overwrite)
    assert contents(tmp_path / "exp") == {"logs/results.csv": b"mine"}
    assert names(tmp_path) == ["exp", "link"]


def test_such_a_path_is_written_and_reported_where_it_ends(tmp_path):
    report = cli.convert(saved(tmp_path / "source", 1), f"{tmp_path}/absent/../out", "--to", "orbax")
    assert value_at(report["destination"]) == 1
    assert names(tmp_path) == ["out", "source"]


def test_a_link_that_dangles_leads_to_where_the_output_goes(tmp_path):
    (tmp_path / "link").symlink_to("elsewhere/out")
    saved(tmp_path / "link", 1)
    assert value_at(tmp_path / "elsewhere/out") == 1


@pytest.mark.parametrize(
    ("source", "destination", "said"),
    [
        ("run", "run/16", "would become a step"),
        ("run/5", "run/16", "would become a step"),
        ("run/5/default", "run/step_16/state", "would become a step"),
        ("run", "run/checkpoints", "would be taken for the steps"),
        ("run", "run/4", "holds a step"),
        ("run/5/default", "run/4", "holds a step"),
        ("run", "run/4/default", "inside a step"),
        ("run", "run/5/state", "inside the source"),
        ("run", "run/5/default/more", "inside the source"),
        ("linked", "run/4", "holds a step"),
        ("run", "absent/../run/5", "holds the source"),
    ],
)
def test_no_step_of_the_sources_run_is_replaced_or_added(tmp_path, source, destination, said):
    save_steps(tmp_path / "run", [4, 5])
    (tmp_path / "linked").symlink_to("run/5")
    assert_refused(tmp_path, source, destination, "--to", "orbax", "--overwrite", said=said)


@pytest.mark.parametrize(
    ("destination", "to"), [("run/export", "orbax"), ("run/best_5", "orbax"), ("run/5/hf", "safetensors")]
)
def test_an_output_may_lie_in_the_run_if_the_run_reads_the_same(tmp_path, destination, to):
    run = save_steps(tmp_path / "run", [4, 5])
    for _ in range(2):
        cli.convert(run, tmp_path / destination, "--to", to, "--step", 4, "--overwrite")
    assert (value_at(run), value_at(tmp_path / destination)) == (5, 4)
    assert tensorferry.CheckpointManager(run).all_steps() == [4, 5]


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00002.safetensors", "huggingface"])
def test_nothing_is_written_where_a_model_folder_would_read_it(tmp_path, name):
    shards = {key: f"model-0000{i}-of-00002.safetensors" for i, key in enumerate("ab", 1)}
    crafted.write(tmp_path, {"hf/model.safetensors.index.json": dict(weight_map=shards)})
    for key, shard in shards.items():
        write_weights(tmp_path / "hf" / shard, {key: np.ones(3, np.float32)})
    assert_refused(tmp_path, "hf", f"hf/{name}", "--to", "safetensors", "--overwrite", said="source")


def test_a_second_file_does_not_make_a_folder_of_one_ambiguous(tmp_path):
    (tmp_path / "hf").mkdir()
    write_weights(tmp_path / "hf/weights.safetensors", tree(1))
    assert_refused(tmp_path, "hf", "hf/other.safetensors", said="read differently")
    cli.convert(tmp_path / "hf/weights.safetensors", tmp_path / "hf/other.safetensors")


@pytest.mark.parametrize(
    ("config", "destination"),
    [
        ("original", "original"),
        ("original/config.json", "original"),
        ("original", "original/model.safetensors"),
        ("converted", "converted"),
        ("links", "original"),
    ],
)
def test_what_config_names_is_never_replaced(tiny, tmp_path, config, destination):
    shutil.copytree(tiny("qwen3"), tmp_path / "original")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/config.json").symlink_to("../original/config.json")
    for name in ("ckpt", "converted"):
        cli.convert(tiny("qwen3"), tmp_path / name)
    assert_refused(tmp_path, "ckpt", destination, "--config", config, "--overwrite", said="config")


def test_a_source_whose_files_are_links_keeps_their_targets(tmp_path):
    real = saved(tmp_path / "real", 1)
    shutil.copytree(real, tmp_path / "links", copy_function=os.symlink)
    assert_refused(tmp_path, "links", "real", "--to", "orbax", "--overwrite", said="holds the source")


@pytest.mark.parametrize(
    "other",
    [
        "model_v2.safetensors",
        "adapter_model.safetensors",
        "model-00001-of-00002.safetensors",
        "tokenizer_training_corpus.txt",
        "classifier.model",
        ".cache/mine",
    ],
)
def test_overwrite_replaces_one_model_and_its_own_files_only(tiny, tmp_path, other):
    saved(tmp_path / "source", 1)
    shutil.copytree(tiny("qwen3"), tmp_path / "models")
    crafted.write(tmp_path / "models", {other: b"mine", "README.md": b"card"})
    command = ("source", "models", "--to", "safetensors", "--overwrite")
    assert_refused(tmp_path, *command, said=f"it holds {other}")
    (tmp_path / "models" / other).unlink()
    cli.run("convert", *command, cwd=tmp_path)
    assert sorted(contents(tmp_path / "models")) == ["model.safetensors", "tensorferry.json"]


def test_overwrite_takes_an_export_that_was_edited_and_saved_anew(tiny, tmp_path):
    output = tmp_path / "out"
    cli.convert(tiny("qwen3"), output, "--to", "hf")
    write_weights(output / "model.safetensors", read_weights(output))
    (output / "config.json").write_text(
        json.dumps(json.loads((output / "config.json").read_text()) | dict(a=1))
    )
    cli.convert(tiny("qwen3"), output, "--to", "hf", "--overwrite")
    assert cli.report("check", output)["notes"] == []


@pytest.mark.parametrize("ocdbt", [True, False])
def test_overwrite_spares_a_file_deep_inside_a_checkpoint(tmp_path, ocdbt):
    name = "d/notes.txt" if ocdbt else "a/notes.txt"
    crafted.write(saved(tmp_path / "out", 1, ocdbt=ocdbt), {name: b"mine"})
    with pytest.raises(tensorferry.Error, match=f"it holds {name}"):
        saved(tmp_path / "out", 2, overwrite=True)
    (tmp_path / "out" / name).unlink()
    assert value_at(saved(tmp_path / "out", 2, overwrite=True)) == 2


@pytest.mark.parametrize(
    "destination",
    ["run/5/small.safetensors", "run/4/small.safetensors", "run/a.safetensors", "run/checkpoints/5"],
)
def test_no_output_hides_a_step_however_the_source_is_named(tmp_path, destination):
    save_steps(tmp_path / "run", [4, 5])
    to = "safetensors" if destination.endswith("safetensors") else "orbax"
    assert_refused(tmp_path, "run/5/default", destination, "--to", to, said="source")


def test_shards_that_an_index_places_elsewhere_are_never_replaced(tmp_path):
    crafted.write(
        tmp_path, {"hf/model.safetensors.index.json": dict(weight_map=dict(a="w/model.safetensors"))}
    )
    (tmp_path / "hf/w").mkdir()
    write_weights(tmp_path / "hf/w/model.safetensors", dict(a=np.ones(3, np.float32)))
    assert_refused(tmp_path, "hf", "hf/w", "--to", "safetensors", "--overwrite", said="holds the source")


def test_a_link_that_the_source_leads_through_is_never_replaced(tmp_path):
    for folder in ("store", "relay", "source"):
        (tmp_path / folder).mkdir()
    write_weights(tmp_path / "store/model.safetensors", tree(1))
    (tmp_path / "relay/model.safetensors").symlink_to("../store/model.safetensors")
    (tmp_path / "source/model.safetensors").symlink_to("../relay/model.safetensors")
    assert_refused(tmp_path, "source", "relay", "--to", "safetensors", "--overwrite", said="holds the source")


@pytest.mark.parametrize("name", ["chat_template.jinja", "LICENSE", "tokenizer.json"])
def test_a_model_file_that_was_added_to_an_export_is_not_overwritten(tmp_path, name):
    cli.convert(saved(tmp_path / "source", 1), tmp_path / "out", "--to", "safetensors")
    crafted.write(tmp_path / "out", {name: b"mine"})
    assert_refused(tmp_path, "source", "out", "--to", "safetensors", "--overwrite", said=name)
