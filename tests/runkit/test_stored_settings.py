import pytest

from runkit import Layer, read_config, resolve
from runkit.config_file import FORMAT_PREFIX, settings_text

VALUES = {"steps": 5, "lr": 1e-06, "use_kl": False, "stop": ["a  # default: 1", "é\n"], "note": None, "extra": {}}


def stored(folder, edit=lambda text: text):
    text = settings_text(VALUES, chosen={"steps"}, derived={"lr", "steps"})
    (folder / "config.yaml").write_bytes(edit(f"{FORMAT_PREFIX}2\n{text}").encode())
    return read_config(folder / "config.yaml")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_stored_settings_come_back_with_what_was_chosen(tmp_path, line_end):
    layer = stored(tmp_path, lambda text: text.replace("\n", line_end))
    assert (layer.values, layer.chosen, layer.derived, layer.run_format) == (VALUES, {"steps": 5}, {"lr"}, 2)


def test_stored_settings_count_an_edited_value_as_chosen(tmp_path):
    layer = stored(tmp_path, lambda text: text.replace("lr: 1e-06", "lr: 0.5").replace("kl: false", "kl: true"))
    assert (layer.chosen, layer.derived) == ({"steps": 5, "lr": 0.5, "use_kl": True}, set())


def test_resolved_config_remembers_only_chosen_keys(schema):
    base = Layer.of_defaults({"lr": 0.1, "steps": 3}, "defaults")
    config = resolve(schema, base, Layer({"steps": 3, "use_kl": False}, "command line"))
    assert (config.lr, config.model_fields_set) == (0.1, {"steps", "use_kl"})
