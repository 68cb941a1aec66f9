"""hf://, against a mock of the Hub, and once against the Hub itself."""

import shutil
import time

import numpy as np
import pytest

from support import cli, stock_transformers, weights


@pytest.fixture
def model(hub, tiny, tmp_path):
    hub.revisions["main"] = weights.edited(tiny("qwen3"), tmp_path / "main", shards=3)
    return hub.revisions["main"]


def downloads(hub):
    return [request for request in hub.api.requests + hub.cdn.requests if "range" in request.headers]


def fill_cache(hub, tmp_path):
    """As huggingface_hub lays it out."""
    commit, folder = hub.commit("main"), tmp_path / "hub-cache/models--org--model"
    shutil.copytree(hub.revisions["main"], folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(commit)


def test_a_model_converts_from_the_hub(hub, model, tmp_path):
    cli.convert(hub.URL, tmp_path / "run")
    cli.run("diff", tmp_path / "run", model)
    assert not (tmp_path / "hub-cache").exists()
    asked = [request.path for request in hub.api.requests if request.path.endswith(".safetensors")]
    assert len(asked) == 3, "the Hub limits how often a file may be resolved"


def test_a_mirror_need_not_know_head(hub, model):
    hub.api.answer = lambda request, body: 405 if request.method == "HEAD" else hub.answer(request, body)
    cli.run("diff", hub.URL, model)


def test_a_listed_file_that_is_not_found_is_asked_for_again(hub, model):
    hub.cdn.answer = lambda request, body: 404 if len(hub.cdn.requests) < 3 else hub.deliver(request, body)
    cli.run("diff", hub.URL, model)
    hub.cdn.answer = lambda *_: 404
    assert "was removed while it was being read" in cli.error("inspect", hub.URL)


@pytest.mark.parametrize(
    ("revision", "spelled"), [("v2", "v2"), ("refs/pr/7", "refs/pr/7"), ("a/b", "a%2Fb")]
)
def test_a_revision_and_a_folder_can_be_named(hub, model, tiny, tmp_path, revision, spelled):
    shutil.copytree(tiny("qwen3"), tmp_path / "other/inner")
    hub.revisions[revision] = tmp_path / "other"
    cli.run("diff", f"{hub.URL}@{spelled}/inner", tiny("qwen3"))


def test_an_orbax_checkpoint_on_the_hub_needs_no_marker(hub, tiny, tmp_path):
    hub.revisions["main"] = tmp_path / "run"
    cli.convert(tiny("qwen3"), tmp_path / "run")
    for marker in list(tmp_path.rglob("commit_success.txt")):
        marker.unlink()
    cli.run("diff", hub.URL, tiny("qwen3"))


def test_a_signed_address_that_expires_is_asked_for_again(hub, model):
    def deliver(request, body):
        if len(hub.cdn.requests) == 8:
            hub.expire()
        return hub.deliver(request, body)

    hub.cdn.answer = deliver
    cli.run("diff", hub.URL, model, "--memory", "8MiB")
    assert hub.signature == 1


@pytest.mark.parametrize("where", ["variable", "file"])
def test_the_token_opens_a_gated_model_and_goes_to_no_other_host(hub, model, tmp_path, monkeypatch, where):
    hub.token = "hf_secret"
    message = cli.error("inspect", hub.URL)
    assert "Access to model org/model is restricted" in message
    assert "set HF_TOKEN" in message
    (tmp_path / "token").write_text("hf_secret\n")
    monkeypatch.setenv(
        *dict(variable=("HF_TOKEN", "hf_secret\n"), file=("HF_TOKEN_PATH", f"{tmp_path}/token"))[where]
    )
    cli.run("diff", hub.URL, model)
    assert hub.cdn.requests
    assert not any("authorization" in request.headers for request in hub.cdn.requests)
    hub.cdn.answer = lambda *_: 403
    message = cli.error("inspect", hub.URL)
    assert f"cannot read {hub.URL}/model-00001" in message
    assert f"the Hub allows the download, but {hub.cdn.url}" in message
    assert "secret" not in message


def test_a_token_that_is_renewed_in_its_file_is_read_again(hub, model, tmp_path, monkeypatch):
    def answer(request, body):
        if len(hub.api.requests) == 3:
            hub.token = "new"
            (tmp_path / "token").write_text(hub.token)
        return hub.answer(request, body)

    hub.token = "old"
    (tmp_path / "token").write_text(hub.token)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN_PATH", "~/token")
    hub.api.answer = answer
    cli.run("inspect", hub.URL)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert "is restricted" in cli.error("inspect", hub.URL)


def test_cached_files_are_not_downloaded(hub, model, tmp_path):
    fill_cache(hub, tmp_path)
    cli.run("diff", hub.URL, model)
    assert hub.api.requests
    assert downloads(hub) == []


@pytest.mark.parametrize("switch", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_the_cache_alone_is_used(hub, model, tmp_path, monkeypatch, switch):
    monkeypatch.setenv(switch, "1")
    assert "HF_HUB_OFFLINE is set" in cli.error("inspect", hub.URL)
    fill_cache(hub, tmp_path)
    cli.run("diff", hub.URL, model)
    assert hub.api.requests == []


@pytest.mark.parametrize("status", [401, 503])
def test_the_cache_stands_in_for_a_hub_that_fails(hub, model, tmp_path, monkeypatch, status):
    monkeypatch.setenv("TENSORFERRY_MAX_ATTEMPTS", "2")
    hub.api.answer = lambda *_: status
    assert f"answers {status}" in cli.error("inspect", hub.URL)
    fill_cache(hub, tmp_path)
    cli.run("diff", hub.URL, model)
    hub.api.answer = lambda *_: 404
    assert "no such model or revision" in cli.error("inspect", hub.URL)


def test_the_cache_never_stands_in_for_a_commit_that_is_known_to_be_newer(hub, model, tmp_path):
    fill_cache(hub, tmp_path)
    (model / "README.md").write_text("newer")
    hub.api.answer = lambda request, body: 403 if "/tree/" in request.path else hub.answer(request, body)
    assert "answers 403" in cli.error("inspect", hub.URL)


def test_what_the_hub_cannot_do_is_refused(hub, model):
    assert "no such model or revision" in cli.error("inspect", f"{hub.URL}@absent")
    assert f"{hub.URL} can only be read" in cli.error("convert", model, hub.URL)


@pytest.mark.full
def test_a_real_model_goes_to_a_failing_bucket_and_back(s3, smollm2, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    s3.proxy.fail_one_in(4)
    cli.convert("hf://HuggingFaceTB/SmolLM2-135M-Instruct", s3 / "run")
    cli.convert(s3 / "run", tmp_path / "back")
    assert len(s3.proxy.faults) > 10
    weights.assert_same_weights(tmp_path / "back", smollm2)
    ids = [list(range(1000, 25_000, 1000))]
    recorded = dict(input_ids=np.array(ids), logits=stock_transformers.logits(smollm2, ids))
    reference = weights.write_weights(tmp_path / "reference.safetensors", recorded)
    for checkpoint in (s3 / "run", tmp_path / "back"):
        assert cli.report("verify", checkpoint, "--logits", reference)["max_abs"] < 1e-3


def test_a_rate_limit_is_waited_out(hub, model):
    answer, times = hub.api.answer, []

    def limited(request, body):
        times.append(time.monotonic())
        return (429, b"", {"RateLimit": '"api"; r=0; t=1'}) if len(times) == 1 else answer(request, body)

    hub.api.answer = limited
    cli.run("inspect", hub.URL)
    assert times[1] - times[0] >= 1
