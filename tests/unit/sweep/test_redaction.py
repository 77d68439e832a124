import functools
import json
import shlex

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sweep.redaction import SecretMasker, mask_secrets, redact_text, register_secrets_from_settings


@pytest.fixture(autouse=True)
def reset_registered_secrets(monkeypatch):
    monkeypatch.setattr("sweep.redaction._get_registered_secrets", functools.cache(set))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:{}@db/a", "postgresql://me:***@db/a"),
        ("redis://:{}@db:6379", "redis://:***@db:6379"),
        ("ftp://me:a@b/{}#?@host/file", "ftp://me:***@host/file"),
        ("['a://me:{0}@x', 'a://me:{0}@y']", "['a://me:***@x', 'a://me:***@y']"),
        ("https://ghp_{0}{0}@host/repo", "https://***@host/repo"),
        ("host=db password={} user=me", "host=db password=*** user=me"),
        ("Server=db;Pwd={};Uid=me", "Server=db;Pwd=***;Uid=me"),
        ("https://host/a?X-Amz-Signature={}&b=1", "https://host/a?X-Amz-Signature=***&b=1"),
        ("Authorization: Bearer {}", "Authorization: Bearer ***"),
    ],
)
def test_only_the_secret_in_a_text_is_masked(text, expected):
    assert redact_text(text.format("Tr0ub4dor3")) == redact_text(expected) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "models:/ipd-decomposer@champion", "page": "http://host:8080/a@b"},
        {"tokenizer": "bert-base-uncased", "eos_token": "endofsequence", "max_token": 123456789},
        {
            "pooling_token": "cls",
            "command": "t --max-token 5 --no-password a  --pad-token endoftext",
        },
        {"command": ["t", "--token", "{token}", "--password", "--verbose"]},
        {"key": "learning_rate", "use_password": True, "mail": "me@example.org"},
    ],
)
def test_ordinary_settings_are_unchanged(settings):
    assert mask_secrets(settings) == settings


def test_setting_with_a_secret_name_is_masked_at_any_depth():
    settings = {"db.password": 1234, "HF_TOKEN": {"choice": ["hf_first_one", "hf_other_one"]}}
    assert mask_secrets(settings) == {"db.password": "***", "HF_TOKEN": {"choice": ["***", "***"]}}


def test_password_from_a_url_is_masked_elsewhere_only_as_a_word():
    SecretMasker({"source": "postgresql://me:postgres@db"})
    assert redact_text("'postgres' is wrong for postgresql") == "'***' is wrong for postgresql"


VALUES = st.sampled_from(
    ["***", "*** (2)", "a", "b", 7, "x://me:a@h", "x://me:b@h", "x://me:***@h"]
)


@given(st.dictionaries(st.sampled_from(["password", "pwd", "url", "n"]), st.lists(VALUES)))
@example({"url": ["x://me:b@h"], "pwd": ["x://me:***@h"]})
def test_masking_is_reversible_and_idempotent(settings):
    masker = SecretMasker(settings)
    masked_settings = masker.mask(settings)
    assert masker.unmask(masked_settings) == settings
    assert mask_secrets(masked_settings) == masker.mask(masked_settings) == masked_settings


@pytest.mark.parametrize("secret", ["Zq", "Zq'Zq", "Zq \"Zq' \\Zq", "Zq&Zq;é", "Zq" * 20])
@pytest.mark.parametrize(
    "template",
    [
        "t --token {} --lr 1",
        "t --api-key={} --lr 1",
        "env HF_TOKEN={} t --lr 1",
        "t -password {} --lr 1",
    ],
)
def test_secret_in_a_command_is_masked_at_any_length_and_quoting(template, secret):
    line = template.format(shlex.quote(secret))
    for command in (line, shlex.split(line), f"bash -c {shlex.quote(line)}"):
        result = mask_secrets({"command": command})
        assert "Zq" not in str(result) and "--lr" in str(result) and mask_secrets(result) == result
    register_secrets_from_settings({"command": line})
    for encode in (str, repr, json.dumps, shlex.quote):
        assert "Zq" not in redact_text(f"got {encode(secret)}.")


def test_short_secret_is_masked_only_as_a_word_and_not_in_other_settings():
    register_secrets_from_settings({"password": 25})
    assert redact_text("pin 25, loss 0.25, 25.5 or 250") == "pin ***, loss 0.25, 25.5 or 250"
    assert mask_secrets({"size": "25"}) == {"size": "25"}


def test_mask_numbering_is_compatible_with_earlier_releases():
    masker = SecretMasker({"api_key": "Zq", "password": "hunter2", "rate": float("nan")})
    assert masker.unmask({"password": "***"}) == {"password": "hunter2"}
