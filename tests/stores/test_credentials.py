"""Where credentials come from. MinIO checks the signatures; all that hands credentials out is a mock."""

import base64
import datetime
import ipaddress
import itertools
import json
import ssl
import subprocess
import urllib.parse

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from benchmarks.servers import S3_KEYS
from support import cli, weights
from support.mocks import Mock

KEY, SECRET = S3_KEYS.values()
KEYS = dict(AccessKeyId=KEY, SecretAccessKey=SECRET)
EMPTY_LISTING = (200, b"<ListBucketResult/>")


@pytest.fixture
def file(tmp_path):
    return weights.write_weights(tmp_path / "m.safetensors", dict(w=np.arange(5)))


@pytest.fixture
def locked(s3, file, monkeypatch):
    """The URL of a file that takes credentials, of which the environment has none."""
    url = f"{s3.upload(file, 'folder')}/{file.name}"
    for name in S3_KEYS:
        monkeypatch.delenv(name)
    return url


@pytest.fixture
def google(gcs, file, monkeypatch):
    """The same in a bucket that takes the tokens in `gcs.tokens`."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{gcs.proxy.url}/storage/v1/")
    gcs.tokens = {"good"}
    gcs.proxy.fault = lambda request: (
        None if request.headers.get("authorization", "").removeprefix("Bearer ") in gcs.tokens else 401
    )
    return f"{gcs.upload(file, 'folder')}/{file.name}"


@pytest.fixture(scope="module")
def rsa_key():
    return rsa.generate_private_key(65537, 2048)


def pem(key):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form).decode()


def set_file(monkeypatch, name, path, text):
    path.write_text(text)
    monkeypatch.setenv(name, str(path))


def form(body):
    return dict(urllib.parse.parse_qsl(body.decode()))


def test_a_public_bucket_needs_none_and_a_private_one_says_so(s3, locked):
    assert "no AWS credentials were found" in cli.error("inspect", locked)
    assert not any("authorization" in request.headers for request in s3.proxy.requests)
    open_to_all(s3)
    cli.run("check", locked)


def open_to_all(s3):
    name = s3.url.removeprefix("s3://")
    allow = dict(Effect="Allow", Principal="*", Action=["s3:GetObject", "s3:ListBucket"])
    resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    policy = json.dumps(dict(Version="2012-10-17", Statement=[allow | dict(Resource=resources)]))
    signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
    put = ["-X", "PUT", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data", policy]
    subprocess.run(
        ["curl", "--fail", "--silent", *signed, *put, f"{s3.proxy.url}/{name}?policy="], check=True
    )


def test_wrong_keys_are_reported_and_never_shown(locked, monkeypatch):
    for name in (*S3_KEYS, "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, KEY if name == "AWS_ACCESS_KEY_ID" else "hush")
    message = cli.error("inspect", locked)
    assert "the credentials from AWS_ACCESS_KEY_ID" in message
    assert "hush" not in message


def test_a_profile_gives_the_keys(locked, tmp_path, monkeypatch):
    keys = "[default]\naws_access_key_id=other\n"
    keys += f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key={SECRET}\n"
    set_file(monkeypatch, "AWS_SHARED_CREDENTIALS_FILE", tmp_path / "credentials", keys)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    cli.run("check", locked)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "the AWS profile absent is in neither" in cli.error("check", locked)


def test_a_profiles_sources_come_in_the_order_of_the_aws_tools(locked, tmp_path, monkeypatch):
    tool = tmp_path / "aws"
    tool.write_text(f"#!/bin/sh\necho '{json.dumps(KEYS)}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", "~/config")
    wrong = "aws_access_key_id = other\naws_secret_access_key = other\n"
    (tmp_path / "config").write_text(f"[default]\n{wrong}credential_process = {tool}")
    cli.run("check", locked)
    set_file(monkeypatch, "AWS_SHARED_CREDENTIALS_FILE", tmp_path / "credentials", f"[default]\n{wrong}")
    assert "the credentials from the AWS profile default" in cli.error("check", locked)
    (tmp_path / "config").write_text("[default]\nrole_arn = arn:role\ncredential_source = Environment")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "/nonexistent")
    cli.run("check", locked)


def test_a_web_identity_is_exchanged(locked, tmp_path, monkeypatch):
    def refusal(code):
        return 400, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode()

    def sts(_, body):
        if len(mock.requests) == 1:
            return refusal("IDPCommunicationError")
        assert (form(body)["WebIdentityToken"], form(body)["RoleArn"]) == ("pod", "arn:role")
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in KEYS.items())
        return 200, f"<Response><Result><Credentials>{fields}</Credentials></Result></Response>".encode()

    set_file(monkeypatch, "AWS_WEB_IDENTITY_TOKEN_FILE", tmp_path / "identity", "pod\n")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:role")
    with Mock(sts) as mock:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", mock.url)
        cli.run("check", locked)
        mock.answer = lambda *_: refusal("ExpiredTokenException")
        assert "arn:role: the server answers 400: ExpiredTokenException" in cli.error("check", locked)


@pytest.mark.parametrize(
    "first", [KEYS | dict(Expiration="2001-01-01T00:00:00Z"), KEYS | dict(AccessKeyId="revoked")]
)
def test_a_containers_keys_are_renewed_when_they_expire_or_are_refused(locked, monkeypatch, first):
    answers = iter([first, KEYS | dict(Expiration="2200-01-01T00:00:00.5+01:00")])
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "pod")
    with Mock(lambda request, _: next(answers) if request.headers["authorization"] == "pod" else 403) as mock:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", mock.url)
        cli.run("check", locked)
    assert len(mock.requests) == 2


@pytest.mark.parametrize("session", ["session", None])
def test_an_instances_metadata_server_is_asked_unless_that_is_disabled(locked, monkeypatch, session):
    def server(request, _):
        if request.method == "PUT":
            return (200, session.encode()) if session else 405
        assert request.headers.get("x-aws-ec2-metadata-token") == session
        return KEYS if request.path.endswith("/security-credentials/trainer") else (200, b"trainer")

    with Mock(server) as mock:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock.url)
        cli.error("check", locked)
        assert mock.requests == []
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        cli.run("check", locked)


def test_a_buckets_region_is_learned_and_no_redirect_is_followed(s3, file):
    source = s3.upload(file, "folder")
    with Mock(lambda *_: 500) as elsewhere:
        moved = (301, b"", {"x-amz-bucket-region": "eu-west-3", "Location": elsewhere.url})
        s3.proxy.fault = lambda request: None if "/eu-west-3/" in request.headers["authorization"] else moved
        cli.run("check", source)
        assert len(s3.proxy.faults) == 1
        s3.proxy.fault = lambda _: (307, b"", dict(Location=elsewhere.url))
        assert "answers 307" in cli.error("check", source)
    assert elsewhere.requests == []


def test_a_profile_may_put_the_bucket_into_the_hosts_name(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("no_proxy", "*")
    with Mock(lambda *_: EMPTY_LISTING) as mock:
        host = f"localhost:{mock.server_port}"
        config = f"[default]\nendpoint_url = http://{host}\ns3 =\n  addressing_style = virtual"
        set_file(monkeypatch, "AWS_CONFIG_FILE", tmp_path / "config", config)
        assert "does not exist" in cli.error("inspect", "s3://bucket/run")
    assert {(each.headers["host"], each.path[:2]) for each in mock.requests} == {(f"bucket.{host}", "/?")}


def test_a_service_account_signs_for_its_token(google, rsa_key, tmp_path, monkeypatch):
    def oauth(_, body):
        signed, _, signature = form(body)["assertion"].rpartition(".")
        decode = lambda text: base64.urlsafe_b64decode(text + "==")  # noqa: E731
        rsa_key.public_key().verify(decode(signature), signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        claims = json.loads(decode(signed.split(".")[1]))
        assert (claims["iss"], claims["exp"] - claims["iat"]) == ("me@lab", 3600)
        assert claims["aud"] == "https://oauth2.googleapis.com/token"
        return dict(access_token="good", expires_in=3600)

    assert "no Google credentials were found" in cli.error("check", google)
    with Mock(oauth) as mock:
        account = dict(
            type="service_account", client_email="me@lab", private_key=pem(rsa_key), token_uri=mock.url
        )
        set_file(monkeypatch, "GOOGLE_APPLICATION_CREDENTIALS", tmp_path / "key.json", json.dumps(account))
        cli.run("check", google)
    assert len(mock.requests) == 1


def test_gclouds_login_is_refreshed_when_its_token_is_refused(google, tmp_path, monkeypatch):
    tokens = iter(["revoked", "good"])
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    with Mock(
        lambda _, body: dict(access_token=next(tokens)) if form(body)["refresh_token"] == "hush" else 400
    ) as mock:
        user = dict(type="authorized_user", refresh_token="hush", token_uri=mock.url)
        (tmp_path / "application_default_credentials.json").write_text(json.dumps(user))
        cli.run("check", google)
        mock.answer = lambda *_: (400, b'{"error": "invalid_grant", "error_description": "Token expired"}')
        message = cli.error("check", google)
    assert (
        "application_default_credentials.json: the server answers 400: Token expired (invalid_grant)"
        in message
    )
    assert "hush" not in message


def test_a_broken_key_file_is_named_and_never_quoted(google, tmp_path, monkeypatch):
    set_file(monkeypatch, "GOOGLE_APPLICATION_CREDENTIALS", tmp_path / "key.json", '{"private_key": "hush')
    message = cli.error("check", google)
    assert "key.json" in message
    assert "hush" not in message
    (tmp_path / "key.json").write_text(" " * 2**21)
    assert "key.json gives more than the limit of 1" in cli.error("check", google)


def test_googles_metadata_server_is_asked_again_before_its_token_expires(google, monkeypatch):
    lifetimes = iter([0, 3600])

    def server(request, _):
        assert request.headers["metadata-flavor"] == "Google"
        return dict(access_token="good", expires_in=next(lifetimes))

    with Mock(server) as mock:
        monkeypatch.setenv("GCE_METADATA_HOST", mock.url.removeprefix("http://"))
        monkeypatch.delenv("NO_GCE_CHECK")
        cli.run("check", google)
    assert len(mock.requests) == 2


def starting_late(answer):
    """A mock that hangs up on its first five connections, which is more than a storage server is given."""
    mock, turns = Mock(answer), itertools.count()
    mock.verify_request = lambda *_: next(turns) >= 5
    return mock


def test_googles_metadata_server_may_start_late(google, monkeypatch):
    with starting_late(lambda *_: dict(access_token="good", expires_in=3600)) as mock:
        monkeypatch.setenv("GCE_METADATA_HOST", mock.url.removeprefix("http://"))
        monkeypatch.delenv("NO_GCE_CHECK")
        cli.run("check", google)


@pytest.mark.parametrize("name", ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_EC2_METADATA_SERVICE_ENDPOINT"])
def test_amazons_metadata_servers_may_start_late(locked, monkeypatch, name):
    def server(request, _):
        if request.method == "PUT":
            return 200, b"session"
        if "/latest/" in request.path and request.headers.get("x-aws-ec2-metadata-token") != "session":
            return 401
        return (200, b"trainer") if request.path.endswith("credentials/") else KEYS

    with starting_late(server) as mock:
        monkeypatch.setenv(name, mock.url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        cli.run("check", locked)


@pytest.mark.parametrize(("command", "words"), [("exit 3", "failed"), ("yes", "gives more than the limit")])
def test_a_credential_process_that_goes_wrong_is_named(tmp_path, monkeypatch, command, words):
    set_file(
        monkeypatch, "AWS_CONFIG_FILE", tmp_path / "config", f"[default]\ncredential_process = {command}"
    )
    assert f"credential_process of the AWS profile default {words}" in cli.error("inspect", "s3://bucket/run")


def test_a_server_is_trusted_only_through_its_authority(rsa_key, tmp_path, monkeypatch):
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "loopback")])
    start, end = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, rsa_key.public_key(), 1, start, end).add_extension(
        address, False
    )
    authority = tmp_path / "authority.pem"
    authority.write_bytes(builder.sign(rsa_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    (tmp_path / "key.pem").write_text(pem(rsa_key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority, tmp_path / "key.pem")
    mock = Mock(lambda *_: EMPTY_LISTING)
    mock.socket = context.wrap_socket(mock.socket, server_side=True)
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    with mock:
        monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url.replace("http:", "https:"))
        assert "set SSL_CERT_FILE" in cli.error("inspect", "s3://bucket/run")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        assert "does not exist" in cli.error("inspect", "s3://bucket/run")
