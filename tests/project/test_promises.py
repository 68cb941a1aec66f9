"""What each release stored still opens, and the flags, the JSON fields and the C++ names stay as they are."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import tensorferry
from promises.make_samples import load_for_tuning
from support import cli, installed
from support.conditions import files
from support.forked import forked
from support.weights import BF16, digests, read_config, read_weights

HERE = cli.ROOT / "tests/promises"
REPORTED = ["inspect", "convert", "check", "diff", "verify", "generate", "recipes", "steps"]

OUTPUT = "--help --json --quiet"
SHARED = f"{OUTPUT} --step --item --config --model --recipe --memory --threads --scratch"
ADAPTER = "--adapter --lora-alpha --quantize"
FLAGS = dict(
    convert=f"{SHARED} {ADAPTER} --to --layout --dtype --params-only --multimodal --compress --zarr"
    " --no-ocdbt --dry-run --overwrite --resume --ray --allow --drop --tokenizer"
    " --scheme --text-only --average --vocab-size",
    steps=OUTPUT,
    inspect=f"{SHARED} --digest --stats",
    check=f"{SHARED} --against --layout",
    diff=f"{SHARED} --atol --rtol",
    verify=f"{SHARED} {ADAPTER} --logits --against --ids --atol --max-kl --plot --allow",
    generate=f"{SHARED} {ADAPTER} --prompt --ids --max-tokens --allow --tokenizer --chat",
    recipes=OUTPUT,
    completions="--help",
)
CHOICES = {
    "--to": "maxtext hf orbax safetensors peft tunix gemma",
    "--layout": "scanned unscanned",
    "--dtype": "bfloat16 float16 float32",
    "--compress": "none zstd planes",
    "--zarr": "2 3",
    "--allow": "nan base mismatch inexact",
    "--quantize": "int8 int4 nf4 float8_e4m3fn none",
}


@pytest.fixture(params=["0.1.0", "0.2.0"])
def stored(request, tmp_path):
    """A copy of one release's samples."""
    return shutil.copytree(HERE / request.param, tmp_path / "stored")


def source(stored, name):
    return json.loads((stored / "sources.json").read_text())[name]


def as_in_json(value):
    return json.loads(json.dumps(value))


def pinned_reports():
    lines = (HERE / "reports.jsonl").read_text().splitlines()
    return dict(zip(REPORTED, map(json.loads, lines), strict=True))


def test_the_flags():
    assert cli.flags() == {command: set(flags.split()) for command, flags in FLAGS.items()}
    for flag, choices in CHOICES.items():
        assert cli.completions("convert", flag, "") == choices.split()


def test_the_headers_and_the_json_of_their_reports(tmp_path):
    build = installed.build(HERE, installed.install(tmp_path / "prefix"))
    lines = subprocess.check_output([build / "surface"]).splitlines()
    assert list(map(json.loads, lines)) == list(pinned_reports().values())


def test_each_command_prints_the_fields_of_its_report(stored, tmp_path):
    model = stored / "maxtext"
    words = dict(convert=[model, tmp_path / "out"], diff=[model, model], verify=[model, "--against", model])
    words |= dict(generate=[model, "--ids", "3", "--max-tokens", "2"], recipes=[], steps=[stored / "run"])
    for command, report in pinned_reports().items():
        fields = {*report, "text"} if command == "generate" else set(report)
        assert set(cli.report(command, *words.get(command, [model]))) == fields
    assert set(cli.report("recipes", "qwen3")) == {"name", "text"}
    assert set(cli.report("check", tmp_path / "nothing", status=2)) == {"error", "kind"}


@pytest.mark.parametrize(
    ("sample", "model"),
    [("maxtext", "llama"), ("planes", "llama"), ("safetensors", "llama"), ("with-recipe", "mine")],
)
def test_a_conversion_gives_its_source_back(stored, tmp_path, sample, model):
    assert cli.report("check", stored / sample)["notes"] == []
    cli.convert(stored / sample, tmp_path / "hf", "--to", "hf")
    weights = as_in_json(digests(read_weights(tmp_path / "hf")))
    assert dict(config=read_config(tmp_path / "hf"), weights=weights) == source(stored, model)


@pytest.mark.parametrize(
    ("sample", "file"),
    [("maxtext", "0/items/d/*000000"), ("planes", "0/items/d/*000000"), ("safetensors", "model.safetensors")],
)
def test_its_checksums_still_find_a_flipped_bit(stored, sample, file):
    (path,) = (stored / sample).glob(file)
    data = bytearray(path.read_bytes())
    data[len(data.rstrip(b"\0")) - 9] ^= 1
    path.write_bytes(data)
    assert cli.report("check", stored / sample, status=1)["damaged"]


def test_a_recipe_means_what_it_meant(stored, tmp_path):
    cli.convert(stored / "with-recipe", tmp_path / "hf")
    (tmp_path / "hf/tensorferry.json").unlink()
    imported = cli.imported(tmp_path / "hf", tmp_path / "again", "--recipe", stored / "mine.yaml")
    assert imported == cli.digests(stored / "with-recipe")


@pytest.mark.parametrize("sample", ["adapter", "adapter-run"])
def test_an_adapter_gives_its_factors_and_settings_back(stored, tmp_path, sample):
    cli.convert(stored / sample, tmp_path / "peft", "--config", stored / "maxtext")
    # A run does not record that its scaled factors were once bfloat16.
    factors = {name: array.astype(BF16) for name, array in read_weights(tmp_path / "peft").items()}
    assert as_in_json(digests(factors)) == source(stored, "lora")["weights"]
    settings = cli.report("inspect", tmp_path / "peft")["adapter"]
    quantize = "nf4:4" if sample == "adapter" else "none"
    assert (settings["rank"], settings["alpha"], settings["quantize"]) == (2, 6, quantize)


@forked
def resume_adapter(stored, base):
    with tensorferry.CheckpointManager(stored / "adapter-run") as manager:
        return load_for_tuning(stored, manager=manager, weights_path=base).source


def test_an_adapter_run_knows_its_base(stored, tmp_path):
    assert resume_adapter(stored, stored / "planes") == "run"
    other = tensorferry.restore(stored / "maxtext")
    other["params"]["params"]["decoder"]["decoder_norm"]["scale"] = np.ones(8, BF16)
    tensorferry.save(tmp_path / "other", other)
    with pytest.raises(ChildProcessError, match="decoder_norm"):
        resume_adapter(stored, tmp_path / "other")


@forked
def go_on_with(run):
    positions = []
    iterator = SimpleNamespace(get_state=dict, set_state=positions.append)
    with tensorferry.CheckpointManager(run, max_to_keep=2) as manager:
        assert (manager.all_steps(), manager.metadata(2)) == ([1, 2], dict(loss=0.5))
        state = tensorferry.load_state(manager.restore(1), manager=manager, iterator=iterator).state
        assert positions == [dict(next_index=8)]
        assert (state["step"], state["name"], state["opt_state"][0]) == (2, "ferry", None)
        np.testing.assert_array_equal(
            state["params"]["w"], np.array([[0, 2, 4], [6, 8, 10]], BF16), strict=True
        )
        np.testing.assert_array_equal(state["opt_state"][1], np.float32([0.5, 2]), strict=True)
        assert state["key"] == jax.random.key(2)
        manager.save(3, state)
    return manager.all_steps()


def test_a_run_goes_on(stored):
    assert cli.report("check", stored / "run")["ok"]
    assert go_on_with(stored / "run") == [2, 3]


def test_a_step_of_two_items_opens_whole():
    run = HERE / "0.2.0/two-items"
    assert cli.report("check", run)["notes"] == []
    state = tensorferry.CheckpointManager(run).restore()
    assert (state["w"].tolist(), state["optimizer_state"]["mu"].tolist()) == ([1, 2], [3])


@forked
def test_a_step_that_orbax_made_around_our_item_opens_whole():
    run = HERE / "0.2.0/hooked-run"
    assert cli.report("check", run)["notes"] == []
    manager = tensorferry.CheckpointManager(run)
    state = manager.restore()
    assert (state["w"].tolist(), state["name"], manager.metadata(1)) == ([*range(6)], "ferry", dict(loss=0.5))
    assert state["key"] == jax.random.key(1)


def test_an_unfinished_conversion_is_known_by_its_journal(stored):
    """Its source is gone, so it cannot be resumed. It is left alone, or cleared without the flag."""
    before, command = files(stored), ("convert", stored / "safetensors", stored / "unfinished")
    assert "/llama" in cli.error(*command, "--resume")
    assert files(stored) == before
    cli.run(*command)
    assert cli.digests(stored / "unfinished") == cli.digests(stored / "maxtext")
    assert not list(stored.glob("*-tmp"))


@pytest.mark.parametrize("stored", ["0.2.0"], indirect=True)
def test_the_records_of_a_model_and_of_a_base_mean_what_they_meant(stored, tmp_path):
    cli.convert(stored / "launcher-run", tmp_path / "trained", "--config", stored / "safetensors")
    assert read_config(tmp_path / "trained")["rope_theta"] == 777
    run = stored / "ordered-adapter-run"
    cli.convert(stored / "safetensors", tmp_path / "merged", "--adapter", run, "--to", "hf")
    assert "differ in query/kernel" in cli.refusal(tmp_path / "merged", tmp_path / "twice", "--adapter", run)


def test_a_conversion_knows_its_original(tmp_path):
    samples = HERE / "0.2.0"
    report = cli.convert(samples / "with-original", tmp_path / "back", "--config", samples / "original")
    assert report["warnings"] == []
    assert cli.digests(tmp_path / "back") == cli.digests(samples / "original")
