import pytest

from tailwatch.config import load_settings, mistyped_variables
from tailwatch_pipelines.errors import InputError


def test_flags_overrule_the_environment_which_overrules_the_file(tmp_path, monkeypatch):
    config = tmp_path / "tailwatch.toml"
    config.write_text("port = 1\nhost = '::1'\n[store]\nraw_days = 3\nmemory_mb = 100\n")
    monkeypatch.setenv("TAILWATCH_PORT", "2")
    monkeypatch.setenv("TAILWATCH_STORE__RAW_DAYS", "4")
    settings = load_settings(config, port=3, host=None)
    assert (settings.port, settings.host, settings.store.raw_days, settings.store.memory_mb) == (3, "::1", 4, 100)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    config = tmp_path / "tailwatch.toml"
    config.write_text("[store]\r\nraw_days = 3\r\n", encoding=encoding, newline="")
    assert load_settings(config).store.raw_days == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[store]\nraw_day = 3", "store.raw_day is not a setting; did you mean store.raw_days?"),
        ("raw_days = 3", "did you mean store.raw_days?"),
        ("[store]\nraw_days = -1", "store.raw_days: Input should be greater than 0"),
        ("kafka = 'broker:9092'", "kafka: Input should be a valid dictionary"),
        ("token_file = 'absent'", "token_file: Path does not point to a file"),
        ("token = ' '", "token is empty"),
        ("port: 1", "line 1"),
        ("tokn = 'the-secret'", "did you mean token?"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix_but_no_value(tmp_path, text, message):
    config = tmp_path / "tailwatch.toml"
    config.write_text(text)
    with pytest.raises(InputError) as raised:
        load_settings(config, kafka={"servers": None})
    assert message in str(raised.value)
    assert "the-secret" not in str(raised.value)


def test_a_mistyped_variable_is_named_and_a_foreign_one_is_not(monkeypatch):
    for name in ("TAILWATCH_STORE_RAW_DAYS", "TAILWATCH_URL", "TAILWATCH_SERVICE_HOST", "TAILWATCH_STORE__MEMORY_MB"):
        monkeypatch.setenv(name, "3")
    assert mistyped_variables() == [
        "TAILWATCH_STORE_RAW_DAYS is not a setting; did you mean TAILWATCH_STORE__RAW_DAYS?"
    ]


def test_a_retired_setting_is_accepted_with_a_warning_that_says_why(tmp_path, monkeypatch, capsys):
    retired = {"store.old_days": "days are counted anew", "store.old_mb": "nothing is cached", "old": "it went"}
    monkeypatch.setattr("tailwatch.config.RETIRED", retired | {"store.unused": "nobody set it"})
    (tmp_path / "tailwatch.toml").write_text("[store]\nold_days = 0\nraw_days = 3\n")
    monkeypatch.setenv("TAILWATCH_STORE__OLD_MB", "5")
    monkeypatch.setenv("TAILWATCH_OLD", "yes")
    assert load_settings(tmp_path / "tailwatch.toml").store.raw_days == 3
    assert capsys.readouterr().err.splitlines() == [
        f"warning: the setting {name} no longer has any effect: {reason}" for name, reason in retired.items()
    ]
    assert mistyped_variables() == []
