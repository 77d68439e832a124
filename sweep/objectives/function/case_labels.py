"""Passing the label of a case to the function parameter that has the case's name.

The label becomes a setting of that case, so that it is stored, displayed and passed like any other.
"""

from collections.abc import Collection, Iterator, Mapping

from ipd.config.nested_dict import NestedDict, merge_dicts
from sweep.objectives.function.signature import CallSignature
from sweep.spec.custom_config import CustomStageConfig


def _iter_case_names(settings: Mapping) -> Iterator[str]:
    for name, options in (settings.get("cases") or {}).items():
        yield name
        for case_settings in options.values():
            yield from _iter_case_names(case_settings or {})


def _insert_labels(settings: Mapping, names: Collection[str]) -> NestedDict:
    """Return a copy of `settings` in which each case in `names` sets its name to its label."""
    cases = {
        name: {
            label: _insert_labels(case_settings or {}, names)
            | ({name: label} if name in names else {})
            for label, case_settings in options.items()
        }
        for name, options in (settings.get("cases") or {}).items()
    }
    return {**settings, "cases": cases} if cases else dict(settings)


def collect_setting_names(config: CustomStageConfig, probes: list[NestedDict]) -> set[str]:
    """Return the names that a function's parameters can have: those of settings and of cases."""
    setting_names = {name for settings in probes for name in settings}
    return setting_names.union(_iter_case_names(config.user_settings))


def add_case_labels(
    config: CustomStageConfig, signature: CallSignature, probes: list[NestedDict]
) -> list[NestedDict]:
    """Add the labels that the function takes to `config`, in place. Return the updated `probes`.

    A case that has the same name as a setting passes no label, and `**settings` receives none.
    """
    names = set(signature.keyword_names).intersection(_iter_case_names(config.user_settings))
    for params in config.space.iter_probe_params():
        names -= config.space.to_settings(params).keys()
    if not names:
        return probes
    config.replace_cases(_insert_labels(config.user_settings, names)["cases"])
    updated_probes = list(config.iter_probe_settings())
    # `probes` ends with the settings of continued trials, which are based on its first item.
    continuations = probes[len(updated_probes) :]
    return updated_probes + [merge_dicts(updated_probes[0], settings) for settings in continuations]
