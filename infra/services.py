"""The configuration and command line of each server in the local stack.

All servers listen only on the loopback interface.
"""

import datetime
import ipaddress
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ipd.errors import InputError
from sweep import environment
from sweep.hashing import compute_digest

HOST = "127.0.0.1"
DEFAULT_PORTS = {
    **{"postgres": 5432, "mlflow": 5000, "ray": 6379, "dashboard": 8265, "s3": 8333},
    **{"master": 9333, "volume": 8080, "filer": 8888},
    **{"s3.grpc": 18333, "master.grpc": 19333, "volume.grpc": 18080, "filer.grpc": 18888},
}
"""A port that is in use when the stack is first created is replaced by a free port."""
SECRET_NAMES = ("postgres", "mlflow", "ray", "s3_key", "s3_secret", "jwt")
IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
NON_ROOT_PREFIX = ["unshare", "--user", "--map-user=65534"] if IS_ROOT else []
"""PostgreSQL refuses to run as root. This prefix changes its user id but not its file access."""
_SEAWEEDFS_COMPONENTS = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class ServerCommand:
    args: list[str]
    env_vars: Mapping[str, str] = field(default_factory=dict)


def find_executable(name: str, package: str) -> str:
    """Search $SWEEP_SERVERS/bin, $PATH and Debian's PostgreSQL directories, in that order.

    Args:
        name: The executable's file name.
        package: The conda-forge package that provides it, for the error message.

    Raises:
        InputError: The executable is not installed.
    """
    directories = [
        os.environ.get("PATH", ""),
        *sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True),
    ]
    if prefix := os.environ.get("SWEEP_SERVERS"):
        directories.insert(0, str(Path(prefix, "bin").resolve()))
    executable = shutil.which(name, path=os.pathsep.join(directories))
    if executable is None:
        raise InputError(
            f"{name} is not installed. Run `micromamba create -p DIR -c conda-forge {package}`, "
            "and set SWEEP_SERVERS=DIR."
        )
    return executable


def configure_postgres(
    directory: Path, ports: Mapping[str, int], secrets: Mapping[str, str]
) -> ServerCommand:
    """Initialise the data directory if necessary, and return the command for PostgreSQL."""
    executable, data_directory = find_executable("postgres", "postgresql"), directory / "data"
    if not (data_directory / "PG_VERSION").exists():
        password_path = directory / "password"
        password_path.write_text(secrets["postgres"])
        initdb = str(Path(executable).resolve().with_name("initdb"))
        options = [
            *("--username=sweep", "--auth=scram-sha-256", f"--pwfile={password_path}"),
            *("--encoding=UTF8", "--no-locale"),
        ]
        subprocess.run(
            [*NON_ROOT_PREFIX, initdb, *options, data_directory],
            check=True,
            stdout=subprocess.DEVNULL,
        )
    options = ["-D", str(data_directory), "-h", HOST, "-p", str(ports["postgres"]), "-k", ""]
    return ServerCommand([*NON_ROOT_PREFIX, executable, *options])


def write_certificate(directory: Path) -> None:
    """Write a self-signed certificate for the loopback address to `cert.pem` and `key.pem`."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=ipd-sweep")
    now = datetime.datetime.now(datetime.UTC)
    alternative_names = [x509.IPAddress(ipaddress.ip_address(HOST)), x509.DNSName("localhost")]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName(alternative_names), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (directory / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def _write_seaweedfs_security(directory: Path, secrets: Mapping[str, str]) -> None:
    """Require credentials on every port.

    By default, the filer, volume and gRPC ports all serve objects without authentication.
    """
    identity = {
        "name": "sweep",
        "credentials": [{"accessKey": secrets["s3_key"], "secretKey": secrets["s3_secret"]}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    write_certificate(directory)  # for mutual TLS between the components
    jwt_scopes = ("signing", "signing.read", "filer_signing", "filer_signing.read")
    sections = [f'[jwt.{scope}]\nkey = "{secrets["jwt"]}{scope}"' for scope in jwt_scopes]
    sections.append('[grpc]\nca = "cert.pem"')
    for component in (*_SEAWEEDFS_COMPONENTS, "client"):
        sections.append(f'[grpc.{component}]\ncert = "cert.pem"\nkey = "key.pem"')
    (directory / "security.toml").write_text("\n".join(sections))


def configure_s3(
    directory: Path, ports: Mapping[str, int], secrets: Mapping[str, str]
) -> ServerCommand:
    """Write the configuration files of SeaweedFS, and return its command."""
    executable = find_executable("weed", "seaweedfs")
    _write_seaweedfs_security(directory, secrets)
    (directory / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    (directory / "data").mkdir(exist_ok=True)
    options = [
        *("-dir=data", f"-ip={HOST}", f"-ip.bind={HOST}"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
        *("-volume.max=0", "-volume.preStopSeconds=0"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false", "-disableHttp"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}.port={ports[name]}" for name in _SEAWEEDFS_COMPONENTS),
        *(f"-{name}.port.grpc={ports[f'{name}.grpc']}" for name in _SEAWEEDFS_COMPONENTS),
    ]
    return ServerCommand([executable, "server", *options])


def configure_mlflow(
    directory: Path, ports: Mapping[str, int], secrets: Mapping[str, str]
) -> ServerCommand:
    return ServerCommand(
        [sys.executable, "-m", "infra.tracking_server", HOST, str(ports["mlflow"])]
    )


def get_ray_temp_directory(secrets: Mapping[str, str]) -> str:
    """Return a temporary directory that is unique to this stack.

    With a shared directory, a job would connect to the most recently started Ray on this machine.
    The path is short because it contains Unix sockets, whose paths have a length limit.
    """
    return f"/tmp/ray-{compute_digest(secrets['ray'])[:10]}"


def configure_ray(
    directory: Path, ports: Mapping[str, int], secrets: Mapping[str, str]
) -> ServerCommand:
    """Return `ray start --head`. Jobs inherit its environment, which locates the other servers."""
    options = [
        *("--head", "--block", f"--port={ports['ray']}"),
        *(f"--dashboard-host={HOST}", f"--dashboard-port={ports['dashboard']}"),
        *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
        *(f"--node-ip-address={HOST}", f"--temp-dir={get_ray_temp_directory(secrets)}"),
    ]
    # A job's `python` must resolve to this interpreter.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return ServerCommand(
        [sys.executable, "-m", "ray.scripts.scripts", "start", *options],
        environment.create_ray_head_env_vars(directory) | {"PATH": search_path},
    )


SERVICES = {
    "postgres": configure_postgres,
    "s3": configure_s3,
    "mlflow": configure_mlflow,
    "ray": configure_ray,
}
"""The function that configures each service, in start-up order."""
