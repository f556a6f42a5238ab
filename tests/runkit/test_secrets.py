import pytest

from runkit import UsageError, secrets
from runkit.secrets import masked, redacted, require_variables, restored, scrubbed, without_known_secrets


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    monkeypatch.setattr(secrets, "_secrets", set())
    monkeypatch.setattr(secrets, "_templates", {})


@pytest.mark.parametrize(
    ("typed", "stored", "variables"),
    [
        (
            {"rm_url": "http://me:p%40ss@host:1/score?mode=strict&api_key=K"},
            {"rm_url": "http://me:${RM_URL_PASSWORD}@host:1/score?mode=strict&api_key=${RM_URL_API_KEY}"},
            {"RM_URL_PASSWORD": "p%40ss", "RM_URL_API_KEY": "K"},
        ),
        (
            {"sglang_urls": ["http://a:1", "https://t0ken@[::1]:2"]},
            {"sglang_urls": ["http://a:1", "https://${SGLANG_URLS_1_USER}@[::1]:2"]},
            {"SGLANG_URLS_1_USER": "t0ken"},
        ),
        (
            {"ray_address": "me:pw@head:6379"},
            {"ray_address": "me:${RAY_ADDRESS_PASSWORD}@head:6379"},
            {"RAY_ADDRESS_PASSWORD": "pw"},
        ),
        (
            {"data": [{"path": "s3://b/x?v=Zm9vYmFy12&v=YmF6cXV4Zg"}]},
            {"data": [{"path": "s3://b/x?v=${DATA_0_PATH_V}&v=${DATA_0_PATH_V_2}"}]},
            {"DATA_0_PATH_V": "Zm9vYmFy12", "DATA_0_PATH_V_2": "YmF6cXV4Zg"},
        ),
        (
            {"kwargs": {"headers": {"Authorization": "Bearer a"}, "hf_token": "b", "key": "0a" * 16}},
            {
                "kwargs": {
                    "headers": {"Authorization": "${KWARGS_HEADERS_AUTHORIZATION}"},
                    "hf_token": "${KWARGS_HF_TOKEN}",
                    "key": "${KWARGS_KEY}",
                }
            },
            {"KWARGS_HEADERS_AUTHORIZATION": "Bearer a", "KWARGS_HF_TOKEN": "b", "KWARGS_KEY": "0a" * 16},
        ),
        (
            {"command": "env DB_PASSWORD='a b' run --api-key k1 --db=pg://u:pw@h --max-tokens 5"},
            {
                "command": "env DB_PASSWORD='${COMMAND_DB_PASSWORD}' run --api-key ${COMMAND_API_KEY} "
                "--db=pg://u:${COMMAND_PASSWORD}@h --max-tokens 5"
            },
            {"COMMAND_DB_PASSWORD": "a b", "COMMAND_API_KEY": "k1", "COMMAND_PASSWORD": "pw"},
        ),
    ],
)
def test_secrets_typed_literally_are_stored_as_variables_and_come_back(typed, stored, variables, monkeypatch):
    assert redacted(restored(typed)) == stored == redacted(stored)
    assert masked(typed) == masked(stored)
    with pytest.raises(UsageError) as refusal:
        require_variables(restored(stored))
    assert all(name in scrubbed(str(refusal.value)) for name in variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert restored(stored) == typed
    require_variables(restored(stored))


@pytest.mark.parametrize(
    ("typed", "real"),
    [
        ("http://me:${MINE}@host/?key=${MINE}", "http://me:a%2Fb&c+d%23@host/?key=a/b%26c%2Bd%23"),
        ("https://host/hook/${MINE}", "https://host/hook/a/b&c+d#"),
        ("${MINE}", "a/b&c+d#"),
    ],
)
def test_secrets_from_the_environment_are_escaped_and_stored_unexpanded(typed, real, monkeypatch):
    monkeypatch.setenv("MINE", "a/b&c+d#")
    assert restored({"rm_url": typed}) == {"rm_url": real}
    assert redacted({"rm_url": real}) == {"rm_url": typed}


def test_secrets_leave_other_settings_alone(monkeypatch):
    monkeypatch.setenv("X", "filled")
    settings = {
        "label_key": "reward_model.ground_truth",
        "input_key": "Question_2024_rewritten_V2",
        "system_prompt": "Solve ${X}$. See http://me:you@example.org, where password=swordfish.",
        "agent_command": "sh -c 'agent --api-key ${X} --token $X'",
        "kwargs": {"eos_token": "END", "think_token": "<think>", "key": "answer", "max_tokens": 3},
        "rm_url": "http://host:80/a@b?task=gsm8k&n=3",
        "prompt_data": "data.jsonl@[0:10]",
    }
    assert restored(settings) == redacted(settings) == settings
    require_variables(settings)


@pytest.mark.parametrize(
    "message",
    [
        "cannot reach http://me:hush@host/x.",
        "got 'http://me:a/hush@host'",
        "url='https://host/x?a=1&sig=hush'",
        """--kwargs: not JSON: {"api_key": "hush",""",
        "unexpected argument 'HF_TOKEN=hush'",
        "curl -H 'Authorization: Bearer hush'",
    ],
)
def test_secrets_are_scrubbed_from_a_message_by_their_look(message):
    assert scrubbed(message) == message.replace("a/hush", "hush").replace("hush", "***")
    assert without_known_secrets(message) == message


def test_secrets_once_read_are_scrubbed_wherever_they_turn_up(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    restored({"rm_url": "http://me:open%20sesame@host?key=PASSWORD"})
    row = {"turns": ["no user with open sesame", "hf_0123456789"], "error": "PASSWORD, RM_URL_PASSWORD", "reward": 1}
    assert without_known_secrets(row) == {
        "turns": ["no user with ***", "***"],
        "error": "***, RM_URL_PASSWORD",
        "reward": 1,
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"mcp_servers": [{"env": {"ANY": "${MINE}"}}]},
        {"openenv_headers": {"X-Who": "me ${MINE}"}},
        {"mcp_servers": ["http://host/s/${MINE}/mcp"]},
        {"genrm_url": "http://host/bot${MINE}"},
        {"openenv_url": "${WHOLE}"},
    ],
)
@pytest.mark.parametrize("value", ["T0-b1x9Zq", "production", "0.25", "v1"])
def test_secrets_include_what_is_substituted_unless_it_is_ordinary(settings, value, monkeypatch):
    monkeypatch.setenv("MINE", value)
    monkeypatch.setenv("WHOLE", f"http://host/score/{value}")
    assert redacted(restored(settings)) == settings
    assert without_known_secrets(f"host score {value}") == f"host score {value}".replace("T0-b1x9Zq", "***")


def test_secrets_include_any_key_that_a_server_is_given():
    typed = {"env": {"GITHUB_PAT": "a1", "STRIPE_KEY": "b2", "COMPAT": "c3"}, "label_key": "d4"}
    stored = {"GITHUB_PAT": "${ENV_GITHUB_PAT}", "STRIPE_KEY": "${ENV_STRIPE_KEY}", "COMPAT": "c3"}
    assert redacted(restored(typed)) == {"env": stored, "label_key": "d4"}
