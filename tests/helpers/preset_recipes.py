"""The training settings of every preset. As a script, it prints them for a machine without Ray."""

import json

from sweep.spec.loader import list_preset_names, load_spec


def collect_preset_settings():
    """Return, by preset, settings that cover every baseline, case, choice and range endpoint."""
    configs = {name: load_spec(name, []).train for name in list_preset_names()}
    return {
        name: {
            "fine_tunes": bool(config.start_from),
            "settings": list(config.iter_probe_settings()),
        }
        for name, config in configs.items()
        if config
    }


if __name__ == "__main__":
    print(json.dumps(collect_preset_settings()))
