"""Each model of the installed MaxText has a preset that agrees with its file, or a reason to have none."""

import shutil

import pytest
from maxtext.checkpoint_conversion.utils.param_mapping import PARAM_MAPPING

import tensorferry
from support import cli
from support.maxtext_names import INSTALLED, SOURCE, TABLES, TYPES, models_of, table_of
from tensorferry import _core
from tensorferry._options import model_options
from tensorferry.maxtext._arithmetic import differences, flags_for, is_listed, parsed

PRESETS = sorted(name for recipe in tensorferry.recipes()["recipes"] for name in recipe["models"])
MODELS = models_of(INSTALLED)
# MaxText's files leave out the groups of experts that the published models route by.
GROUPS = ["n_routing_groups", "topk_routing_group"]
UNLIKE_THE_FILE = {"deepseek3-671b": GROUPS, "deepseek3.2-671b": GROUPS}
UNLIKE_THE_FILE["deepseek2-236b"] = ["tensorferry.expert_groups.count", "tensorferry.expert_groups.kept"]
# Hy4's turns the halves of a head, where transformers and vLLM turn pairs.
UNLIKE_THE_FILE["hy4-preview"] = ["rope_type"]
# They also pad Gemma 2's embedding past its vocabulary.
UNLIKE_THE_FILE |= {f"gemma2-{size}": ["vocab_size"] for size in ("2b", "9b", "27b")}


def unaccounted(source, model, output):
    """The models that have neither a preset nor a refusal with a reason."""
    others = sorted(models_of(source) - set(PRESETS))
    return [
        name
        for name in others
        if f"no recipe covers {name}: " not in cli.refusal(model, output, "--model", name)
    ]


def test_each_model_has_a_recipe_or_a_reason(tiny, tmp_path):
    assert table_of(INSTALLED) == PARAM_MAPPING.keys()
    assert unaccounted(SOURCE, tiny("qwen3"), tmp_path / "output") == []


def test_the_new_models_of_a_newer_maxtext_are_named(tiny, tmp_path):
    newer = tmp_path / "maxtext"
    additions = {
        TABLES: ("\nPARAM_MAPPING = {", '"converted": None,'),
        TYPES: ("\nModelName = Literal[", '"accepted",'),
    }
    for file, (start, entry) in additions.items():
        (newer / file).parent.mkdir(parents=True)
        (newer / file).write_text((INSTALLED / file).read_text().replace(start, start + entry))
    shutil.copytree(INSTALLED / "configs/models", newer / "configs/models")
    (newer / "configs/models/described.yml").touch()
    assert unaccounted(newer, tiny("qwen3"), tmp_path / "output") == ["accepted", "converted", "described"]


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_the_values_of_maxtexts_file(name):
    assert name in MODELS
    arguments = _core.Model.named(model_options(None, name, None)).with_tower(True).arguments()
    theirs = flags_for([f"model_name={name}"])
    assert differences(flags_for(arguments), theirs) == UNLIKE_THE_FILE.get(name, [])
    # The others are the sizes of the tower, and the like.
    others = {key: value for key, value in parsed(arguments).items() if not is_listed(key)}
    idle = set() if theirs["use_mrope"] else {"mrope_section"}
    idle |= {"use_audio"}  # MaxText's audio tower has a shorter window than the published one.
    for key in others.keys() - {"use_multimodal", "scan_layers", *idle}:
        assert others[key] == theirs[key], key
