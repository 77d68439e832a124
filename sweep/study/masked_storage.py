"""A view of the study database with secrets masked, for Optuna's dashboard."""

from typing import Any

from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial

from sweep.redaction import mask_secrets, register_secrets_from_settings
from sweep.study.migrations import mask_trial


class MaskedStorage(RDBStorage):
    """Masks the secrets that an earlier release stored, in sweeps that have not run since."""

    def __init__(self, storage: RDBStorage) -> None:
        vars(self).update(vars(storage))  # Share the connection pool of `storage`.

    def get_all_studies(self) -> list[Any]:
        studies = super().get_all_studies()
        for study in studies:
            register_secrets_from_settings(study.user_attrs)
            study.user_attrs = mask_secrets(study.user_attrs)
        return studies

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        return mask_secrets(super().get_study_user_attrs(study_id))

    def get_trial(self, trial_id: int) -> FrozenTrial:
        return mask_trial(super().get_trial(trial_id), mask_secrets)

    def get_all_trials(self, *args: Any, **kwargs: Any) -> list[FrozenTrial]:
        trials = super().get_all_trials(*args, **kwargs)
        return [mask_trial(trial, mask_secrets) for trial in trials]
