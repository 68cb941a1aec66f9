"""What the launcher will not run."""

import pytest
from maxtext.common import checkpointing

from support.conditions import assert_mentions
from support.launched import TRAIN, run


def refusal(folder, entry=TRAIN, **options):
    failed = run(entry, folder, status=2, model_name="gpt3-52k", steps=2, **options)
    assert not failed.checkpoints.exists()
    return failed.log


def test_each_flag_that_cannot_be_honoured_is_named(tmp_path):
    flags = dict(enable_single_controller=True, elastic_enabled=True, enable_multi_tier_checkpointing=True)
    flags |= dict(enable_continuous_checkpointing=True, checkpoint_todelete_subdir="bin", enable_diloco=True)
    flags |= dict(expansion_factor_real_data=2)
    error = refusal(tmp_path, dataset_type="grain", **flags)
    assert_mentions(error, "cannot honour", *(f"{flag}={value}" for flag, value in flags.items()))


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [("JAX_PLATFORMS", "proxy", "Pathways"), ("M_ELASTIC_ENABLED", "true", "elastic_enabled=True")],
)
def test_variables_are_refused_too(tmp_path, monkeypatch, variable, value, named):
    def only_when_the_config_is_read():
        # Earlier, MaxText itself would look for Pathways' server.
        monkeypatch.setattr("pathwaysutils.initialize", lambda: monkeypatch.setenv(variable, value))

    assert named in refusal(tmp_path, before=only_when_the_config_is_read)


@pytest.mark.parametrize("entry", ["maxtext.trainers.post_train.rl.train_rl", "no.such"])
def test_other_entry_points_are_refused_with_the_list(tmp_path, entry):
    assert_mentions(refusal(tmp_path, entry), entry, TRAIN)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: delattr(checkpointing, "all_steps"), "checkpointing.all_steps"),
        (lambda: setattr(checkpointing, "save_checkpoint", lambda manager, step, state: 0), "data_iterator"),
    ],
    ids=["function", "parameter"],
)
def test_another_maxtext_is_refused_with_the_tested_version(tmp_path, change, named):
    assert_mentions(refusal(tmp_path, before=change), named, "maxtext==0.2.7")
