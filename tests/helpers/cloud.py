"""Loopback substitutes for cloud services: temporary S3 credentials, and TLS for PostgreSQL."""

import contextlib
import hashlib
import http.server
import json
import signal
import threading

import boto3
import psycopg
from botocore.exceptions import ClientError

from infra.services import write_certificate
from tests.helpers.harness import wait_until

KEY, SECRET = "TEAMKEY", "the-teams-own-secret"
SSO_TOKEN, START_URL = "a-cached-login", "http://127.0.0.1/start"
DISTANT_EXPIRY = "2100-01-01T00:00:00Z"
ROLES_PATH = "/latest/meta-data/iam/security-credentials/"


def add_prefix_scoped_key(stack):
    """Add the access key KEY, with access to s3://sweep/team only."""
    file = stack.directory / "s3" / "s3.json"
    config = json.loads(file.read_text())
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    actions = [f"{action}:sweep/team/*" for action in ("Read", "Write", "List")]
    config["identities"].append({"name": "team", "credentials": credentials, "actions": actions})
    file.write_text(json.dumps(config))
    stack.get_process("s3").send_signal(signal.SIGHUP)
    client = boto3.client(
        "s3",
        endpoint_url=stack.get_env_vars()["AWS_ENDPOINT_URL"],
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )

    def is_key_accepted():
        with contextlib.suppress(ClientError):
            return client.list_buckets()

    wait_until(is_key_accepted, 20)


class _CredentialsHandler(http.server.BaseHTTPRequestHandler):
    """Serves KEY through mocks of the EC2 metadata API and the AWS SSO portal API."""

    def do_PUT(self):
        self.send_text("session")

    def do_GET(self):
        is_instance = self.headers["x-aws-ec2-metadata-token"] == "session"
        if is_instance and self.path == ROLES_PATH:
            self.send_text("sweeper")
        elif is_instance and self.path == f"{ROLES_PATH}sweeper":
            keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET}
            self.send_text(json.dumps(keys | {"Token": "", "Expiration": DISTANT_EXPIRY}))
        elif self.headers["x-amz-sso_bearer_token"] == SSO_TOKEN:
            keys = {"accessKeyId": KEY, "secretAccessKey": SECRET, "sessionToken": ""}
            self.send_text(json.dumps({"roleCredentials": keys | {"expiration": 4 * 10**12}}))
        else:
            self.send_error(401)

    def send_text(self, text):
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def _write_profile(home):
    """Write the files that `aws configure sso` and `aws sso login` would."""
    (cache := home / ".aws/sso/cache").mkdir(parents=True)
    (home / ".aws/config").write_text(
        f"[profile team]\nsso_start_url = {START_URL}\nsso_region = us-east-1\n"
        "sso_account_id = 1\nsso_role_name = sweeper\n"
    )
    login = json.dumps({"accessToken": SSO_TOKEN, "expiresAt": DISTANT_EXPIRY})
    (cache / f"{hashlib.sha1(START_URL.encode()).hexdigest()}.json").write_text(login)


@contextlib.contextmanager
def use_temporary_credentials(user, source):
    """Make `user` access s3://sweep/team with credentials from `source`: "role" or "profile"."""
    del user.env_vars["AWS_ACCESS_KEY_ID"], user.env_vars["AWS_SECRET_ACCESS_KEY"]
    user.env_vars |= {"HOME": str(user.directory), "SWEEP_STORE": "s3://sweep/team"}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _CredentialsHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        if source == "role":
            user.env_vars["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = url
            user.env_vars["AWS_EC2_METADATA_DISABLED"] = "false"
        else:
            _write_profile(user.directory)
            user.env_vars |= {"AWS_PROFILE": "team", "AWS_ENDPOINT_URL_SSO": url}
        try:
            yield
        finally:
            server.shutdown()


def require_tls(stack):
    """Make PostgreSQL require TLS, and return the documented variables for connecting to it."""
    data_directory = stack.directory / "postgres" / "data"
    write_certificate(data_directory)
    (data_directory / "key.pem").chmod(0o600)
    (data_directory / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
    with (data_directory / "postgresql.conf").open("a") as config:
        config.write("ssl = on\nssl_cert_file = 'cert.pem'\nssl_key_file = 'key.pem'\n")
    stack.get_process("postgres").send_signal(signal.SIGHUP)
    location, password = f"127.0.0.1:{stack.ports['postgres']}/postgres", stack.secrets["postgres"]
    query = f"sslmode=verify-full&sslrootcert={data_directory}/cert.pem"
    url = f"postgresql://sweep@{location}?{query}"

    def is_ready():
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url, password=password):
            return True

    wait_until(is_ready, 20)
    return {"SWEEP_STUDY_DB": url, "PGPASSWORD": password}
