import pytest

from tdoanet.training.config import build_parser, parse

CONFIG = "# naïve µs\nname: mine\nnetwork:\n  hidden_units: 7\noptimizer:\n  learning_rate: 1e-3\n"


@pytest.fixture(scope="module")
def parser():
    return build_parser()


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.encode("cp1252"),
        CONFIG.replace(" ", "\xa0").encode(),
    ],
    ids=["clean", "byte-order mark", "PowerShell", "Windows", "pasted"],
)
def test_a_config_reads_the_same_however_it_was_saved(parser, tmp_path, saved):
    (tmp_path / "mine.yaml").write_bytes(saved)
    config = parse(parser, [f"--config={tmp_path / 'mine.yaml'}", "--seed", "3"])
    assert (config.name, config.network.init_args.hidden_units) == ("mine", 7)
    assert (config.optimizer.learning_rate, config.seed) == (0.001, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("trainer:\n\tmax_epochs: 3\n", "not tabs"),
        ("trainer:\n  max_epochs: 3\ntrainer:\n  max_steps: 9\n", "'trainer' stands twice"),
        ("trainer:\n  max_epoch: 3\n", "max_epoch"),
        ("optimizer:\n  learning_rate: 0,01\n", "0,01"),
        ("optimizer:\n  learning_rate:\n", "'learning_rate' has no value"),
        ("#" * 2 * 10**6, "too large"),
    ],
    ids=["empty", "tabs", "twice", "misspelt", "decimal comma", "no value", "large"],
)
def test_a_faulty_config_is_named_with_its_cause(parser, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)mine.yaml.*{message}"):
        parse(parser, ["--config", str(tmp_path / "mine.yaml")])


@pytest.mark.parametrize("name", ["paper", "paper.yaml", "configs/paper.yaml"])
def test_shipped_configs_are_found_from_any_folder_and_flags_override_them(parser, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config = parse(parser, ["--config", name, "--data.dataset", "3"])
    assert (config.trainer.max_epochs, config.data.init_args.dataset) == (100, 3)
