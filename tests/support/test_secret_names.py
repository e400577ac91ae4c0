"""Which names count as those of secrets."""

import pytest

from pytest_gpushard.support.secrets import MASK, Secrets, masked_words, may_be_secret

VALUE = "hunter2hunter2"
SECRET = [
    "HF_TOKEN",
    "MYSECRET",
    "APP_SECRETS",
    "DB_PASSWORD",
    "DB_PASSWD",
    "PASSPHRASE",
    "CREDENTIALS",
    "APIKEY",
    "API_KEY",
    "AWS_ACCESS_KEY_ID",
    "PRIVATE_KEYS",
    "SLACK_WEBHOOK",
    "CONNECTION_STRING",
    "CI_JOB_JWT",
    "DOCKER_CREDS",
    "DB_PASS",
    "DB_PWD",
    "SSH_KEY",
    "BASIC_AUTH",
    "AUTHORIZATION",
    "BEARER",
    "COOKIE",
    "SENTRY_DSN",
    "GH_PAT",
]


@pytest.mark.parametrize("name", SECRET)
def test_one_name_is_secret_as_a_variable_as_an_option_and_in_a_digest(name):
    option = "--" + name.lower()
    assert Secrets({name: VALUE}).mask(f"got {VALUE}") == f"got {MASK}"
    assert masked_words([option, VALUE, f"{option}={VALUE}"], {})[1:] == (MASK, f"{option}={MASK}")
    assert may_be_secret(name, VALUE)


@pytest.mark.parametrize("name", ["PATH", "BYPASS", "MONKEY", "TOKENIZERS", "HF_TOKEN_PATH", "PWD"])
def test_a_name_that_only_resembles_one_is_not_masked(name):
    assert Secrets({name: VALUE}).mask(VALUE) == VALUE
