import pytest

from runyard.kit.errors import StartupError
from runyard.kit.settings import load_settings

CLEAN = "data_dir: données\ngrpc:\n  listen: '127.0.0.1:7'\nlimits:\nauth: {admin_key: '${KEY}'}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "a: #secret")

    def write_and_load(content):
        (tmp_path / "runyard.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(tmp_path / "runyard.yaml")

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(load, tmp_path, encoding, line_end):
    settings = load(CLEAN.replace("\n", line_end).encode(encoding))
    assert (settings.data_dir, settings.grpc.listen) == (tmp_path / "données", "127.0.0.1:7")
    assert settings.auth.admin_key.get_secret_value() == "a: #secret"
    assert "secret" not in repr(settings.auth.admin_key)


def test_variables_work_unquoted_inside_braces(load):
    auth = load("auth: {admin_key: ${KEY}, mesh_secret: ${UNSET:-fallback}-$${KEY}}").auth
    assert (auth.admin_key.get_secret_value(), auth.mesh_secret.get_secret_value()) == ("a: #secret", "fallback-${KEY}")


def test_the_environment_overrides_the_file(load, monkeypatch):
    monkeypatch.setenv("RUNYARD_GRPC__LISTEN", "127.0.0.1:8")
    monkeypatch.setenv("RUNYARD_LIMITS__MAX_STEPS", "3")
    monkeypatch.setenv("RUNYARD_PEERS__ROUTER", '["127.0.0.1:1", "127.0.0.1:2"]')
    monkeypatch.setenv("RUNYARD_API_KEY", "not a setting")
    settings = load(CLEAN)
    assert (settings.grpc.listen, settings.limits.max_steps) == ("127.0.0.1:8", 3)
    assert settings.peers.router == "127.0.0.1:1,127.0.0.1:2"
    monkeypatch.setenv("RUNYARD_DATABSE_URL", "postgresql://x")
    with pytest.raises(StartupError, match=r"RUNYARD_DATABSE_URL.*did you mean 'database_url'"):
        load(CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("databse_url: x", "unknown key 'databse_url'; did you mean 'database_url'"),
        ("grpc: {lisen: x}", "grpc: unknown key 'lisen'; did you mean 'listen'"),
        ("grpc: {listen: 50051}", "grpc.listen: '50051' is not HOST:PORT"),
        ("limits: {max_steps: 0}", "limits.max_steps"),
        ("redis_url: ${UNSET}", "UNSET is not set"),
        ("redis_url: hunter2\nredis_url: hunter2", ":2: found duplicate key"),
        ("grpc:\n\tlisten: x", ":2:"),
        ("- a list", "keys and values"),
        ("data_dir: é".encode("cp1252"), "UTF-8"),
        pytest.param("a: " + "[" * 600, "nest", id="deep"),
        pytest.param(
            "a: &a [1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 8}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "more than",
            id="aliases",
        ),
    ],
)
def test_a_mistake_is_named_without_quoting_secrets(load, content, cause):
    with pytest.raises(StartupError) as caught:
        load(content)
    assert cause in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_the_default_data_folder_is_beside_the_file(tmp_path):
    (tmp_path / "runyard.yaml").write_text("log_level: info")
    assert load_settings(tmp_path / "runyard.yaml").data_dir == tmp_path / ".runyard"


@pytest.mark.parametrize("secret", ["", "whsec_abcde", "whsec_!!"])
def test_a_webhook_secret_that_cannot_sign_is_refused(tmp_path, secret):
    (tmp_path / "runyard.yaml").write_text(f"webhooks: [{{url: 'http://127.0.0.1', secret: '{secret}'}}]")
    with pytest.raises(StartupError, match="base64"):
        load_settings(tmp_path / "runyard.yaml")


def test_an_empty_user_field_never_means_everyones_records(tmp_path):
    (tmp_path / "runyard.yaml").write_text('tools: {records: [{name: a, file: a.csv, user_field: "${UNSET:-}"}]}')
    with pytest.raises(StartupError, match="user_field"):
        load_settings(tmp_path / "runyard.yaml")
