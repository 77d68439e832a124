"""The remedy to suggest for each kind of failure.

This project's errors are recognised by their class. Errors of libraries and servers are recognised
by their text, since many of them have no specific class.
"""

import contextlib
import re
import sqlite3
from collections.abc import Callable, Iterator
from typing import Literal

from ipd.errors import InputError
from sweep.errors import (
    ArtifactUploadError,
    DatabricksError,
    NodeTimeoutError,
    RegistryAccessError,
    StudyUrlError,
    SweepFailed,
    TransactionPoolerError,
    UnsharedStoreError,
    format_error,
    is_disk_full,
    iter_causes,
)

CheckName = Literal["package", "store", "database", "MLflow", "disk", "Ray", "GPU", "compiler"]
_ErrorPredicate = Callable[[BaseException], bool]


class NoCudaSupportError(SweepFailed):
    """torch was built without CUDA."""


class GpuCountError(SweepFailed):
    """Ray and torch disagree about the number of GPUs on a node."""


def _match_text(pattern: str) -> _ErrorPredicate:
    return lambda error: bool(re.search(pattern, format_error(error)))


def _match_cause(*error_types: type[BaseException]) -> _ErrorPredicate:
    return lambda error: any(isinstance(cause, error_types) for cause in iter_causes(error))


def _is_botocore_error(error: BaseException) -> bool:
    return any(type(cause).__module__.startswith("botocore") for cause in iter_causes(error))


_is_sqlite_file_error = _match_cause(
    sqlite3.Error, PermissionError, FileExistsError, FileNotFoundError, NotADirectoryError
)
_SQLITE_REMEDY = "Check that the file is a valid, writable SQLite database on a local disk."
_ENDPOINT_REMEDY = (
    "Check AWS_ENDPOINT_URL, which must be unset for AWS itself, and that this machine can reach "
    "the server."
)
_WORKER_REMEDY = (
    "Check that node's logs in the Ray dashboard. Possible causes are too little memory, or a "
    "server that drops the node's packets."
)
GPU_COUNT_REMEDY = (
    "Start Ray without --num-gpus, so that it detects the GPUs, and check CUDA_VISIBLE_DEVICES."
)
DEFAULT_REMEDIES: dict[CheckName, str] = {
    "package": "Install the driver's versions of ipd-sweep and its dependencies on this machine. "
    "The most reliable way is one container image for all nodes.",
    "store": "Set SWEEP_STORE to a writable directory, or to s3://bucket/prefix.",
    "database": "Check the host and the port in SWEEP_STUDY_DB, and that this machine can reach "
    "the server.",
    "MLflow": "Check MLFLOW_TRACKING_URI, and that this machine can reach the server.",
    "disk": "Free disk space, for example with `sweep clean`, or move SWEEP_HOME, SWEEP_STORE or "
    "TMPDIR to a larger disk.",
    "Ray": "Check RAY_ADDRESS, and that this machine is a node of the cluster. From another "
    "machine, use `ray job submit`. If RAY_ADDRESS is unset, a sweep starts a local cluster.",
    "GPU": "Check that `nvidia-smi` works on this node, and that its container has access to the "
    "GPU. On GKE, LD_LIBRARY_PATH must include /usr/local/nvidia/lib64.",
    "compiler": "Install gcc and Python's headers, or set CC to a C compiler. Without one, "
    "training runs uncompiled, which is slower.",
}
_SPECIFIC_REMEDIES: dict[CheckName, dict[_ErrorPredicate, str]] = {
    "store": {
        is_disk_full: "Free disk space, or move SWEEP_STORE to a larger disk.",
        _match_text("ProfileNotFound"): (
            "Add that profile to ~/.aws/config on this machine, or unset AWS_PROFILE."
        ),
        _match_text("SSO|ExpiredToken|TokenRetrieval"): (
            "Log in again, for example with `aws sso login`. A login expires within hours, so use "
            "an IAM role for a long sweep."
        ),
        _match_text("NoCredentials|PartialCredentials"): (
            "Give this machine an instance role, AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY. Instance roles are ignored while AWS_EC2_METADATA_DISABLED is "
            "set."
        ),
        _match_text("InvalidAccessKeyId|SignatureDoesNotMatch"): (
            "Correct AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. To use a role or a profile, "
            "unset them, since they take precedence."
        ),
        _match_text("AccessDenied"): (
            "Allow s3:ListBucket, GetObject, PutObject, DeleteObject and AbortMultipartUpload "
            "under the store's prefix."
        ),
        _match_text("NoSuchBucket"): "Create the bucket, or correct its name in SWEEP_STORE.",
        _match_text("Region|Redirect|AuthorizationHeaderMalformed"): (
            "Set AWS_DEFAULT_REGION to the bucket's region."
        ),
        _match_text("SSL"): "Set AWS_CA_BUNDLE to the CA certificate file of the server.",
        _match_text("Invalid endpoint"): _ENDPOINT_REMEDY,
        _is_botocore_error: _ENDPOINT_REMEDY,
    },
    "database": {
        _match_cause(StudyUrlError): (
            "Correct it, or unset it to store the studies in a SQLite file under SWEEP_HOME."
        ),
        _match_cause(TransactionPoolerError): "In PgBouncer, set `pool_mode = session`.",
        _match_text("certificate"): (
            "Add sslrootcert=FILE to SWEEP_STUDY_DB, with the provider's certificate file, and use "
            "the host name that is in the server's certificate."
        ),
        _match_text("does not support SSL"): (
            "Enable TLS on the server, or remove sslmode from SWEEP_STUDY_DB."
        ),
        _match_text("authentication failed|no password"): (
            "Correct the user name and the password in SWEEP_STUDY_DB or PGPASSWORD. In a URL, "
            "write @ as %40 and % as %25."
        ),
        _match_text("pg_hba"): (
            "Allow this machine in the server's pg_hba.conf. If the server requires TLS, add "
            "sslmode=verify-full to SWEEP_STUDY_DB."
        ),
        _match_text("does not exist"): "Create that database or user, or correct SWEEP_STUDY_DB.",
        _match_text("permission denied|read-only"): (
            "Use the primary server, and a user who may create tables in the database and write to "
            "them."
        ),
        _is_sqlite_file_error: f"{_SQLITE_REMEDY} SWEEP_HOME or SWEEP_STUDY_DB sets its path.",
    },
    "MLflow": {
        _match_cause(DatabricksError): (
            "If MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI are unset, runs are stored in a SQLite "
            "file under SWEEP_HOME."
        ),
        _match_text("Invalid Host"): "Add this host to the server's MLFLOW_SERVER_ALLOWED_HOSTS.",
        _match_cause(RegistryAccessError): (
            "Ask its owner or the server's administrator for the EDIT permission on that model. A "
            "custom stage can also use another name in `register`."
        ),
        _match_text(r"\b413\b|Too Large|EntityTooLarge"): (
            "Raise the request size limit of the proxy in front of MLflow. In nginx, set "
            "`client_max_body_size 0`."
        ),
        _match_text(r"code 40[13]\b|UNAUTHENTICATED|PERMISSION_DENIED"): (
            "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, "
            "for a user with write access."
        ),
        _match_text("SSL"): (
            "Set MLFLOW_TRACKING_SERVER_CERT_PATH to the CA certificate file of the server."
        ),
        _match_cause(ArtifactUploadError): (
            "Give this machine write access to that location, or start the server with "
            "--serve-artifacts."
        ),
        _is_sqlite_file_error: f"{_SQLITE_REMEDY} SWEEP_HOME or MLFLOW_TRACKING_URI sets its path.",
    },
    "Ray": {
        _match_cause(UnsharedStoreError): "A directory store must be on a shared file system.",
        _match_text("[Aa]uthentication"): (
            "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's token."
        ),
        _match_text("[Vv]ersion mismatch"): (
            "Install the cluster's versions of Ray and Python on this machine."
        ),
        _match_text("Unschedulable"): (
            "That node has just left the cluster. Run `sweep doctor` to check another one."
        ),
        _match_cause(NodeTimeoutError): _WORKER_REMEDY,
        _match_text("Crashed|Died"): _WORKER_REMEDY,
    },
    "GPU": {
        _match_cause(NoCudaSupportError): "Install a CUDA build of torch on this node.",
        _match_text("too old"): "Update the NVIDIA driver, or install torch for an older CUDA.",
        _match_text("no kernel image"): "Install a build of torch that supports this GPU.",
        _match_text("out of memory"): (
            "Other processes are using this GPU's memory. `nvidia-smi` lists them."
        ),
        _match_cause(GpuCountError): GPU_COUNT_REMEDY,
    },
    "compiler": {
        _match_text("libcuda"): "Add the directory that contains libcuda.so.1 to LD_LIBRARY_PATH.",
    },
}
"""For each check, the first predicate that matches the error selects the remedy."""


def get_remedy(check_name: CheckName, error: BaseException) -> str:
    """Return what the user should do about `error`, which the check `check_name` raised."""
    for predicate, remedy in _SPECIFIC_REMEDIES.get(check_name, {}).items():
        if predicate(error):
            return remedy
    return DEFAULT_REMEDIES[check_name]


@contextlib.contextmanager
def append_remedy(check_name: CheckName) -> Iterator[None]:
    """Append a line with the remedy to an InputError that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}\n{get_remedy(check_name, error)}") from error
