"""Tests of the local stack: authentication, loopback binding and shutdown."""

import base64
import hmac
import ipaddress
import json
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil

from infra.services import SERVICES
from infra.stack import LocalStack
from sweep.storage.backends import open_store
from sweep.tracking.client import connect_to_mlflow
from tests.helpers.harness import find_installed, skip_unless

PRIVATE_CONTENT = b"requires authentication"


def fetch_url(port, path, authorization=None):
    """Return the response body from a local port, or the HTTP status if it is an error."""
    headers = {"Authorization": authorization} if authorization else {}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", headers=headers)
    try:
        with urllib.request.urlopen(request, timeout=20) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        return error.code


def find_file_id(stack):
    """Return the SeaweedFS file id of PRIVATE_CONTENT, from the 20-byte header before it."""
    for volume in (stack.directory / "s3" / "data").glob("*.dat"):
        content = volume.read_bytes()
        if PRIVATE_CONTENT in content:
            # The header holds a cookie, a key and two sizes.
            cookie, key = struct.unpack_from(">IQ", content, content.index(PRIVATE_CONTENT) - 20)
            return f"{volume.stem.rpartition('_')[2]},{key:02x}{cookie:08x}"
    raise AssertionError("no volume contains the object")


def create_bearer_token(claims, key):
    """Return an Authorization header with a JWT that is signed with `key`."""

    def encode_base64(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    parts = ({"alg": "HS256", "typ": "JWT"}, claims | {"exp": int(time.time()) + 60})
    message = b".".join(encode_base64(json.dumps(part).encode()) for part in parts)
    signature = encode_base64(hmac.digest(key.encode(), message, "sha256"))
    return f"Bearer {message.decode()}.{signature.decode()}"


def assert_credentials_are_required(user, stack):
    """Assert that URLs which serve content with credentials are refused without them."""
    ports, secrets = stack.ports, stack.secrets
    user.env_vars |= stack.get_env_vars()
    with user.activate_env():
        client = connect_to_mlflow()
        run = client.create_run(client.create_experiment("e")).info
        key = f"{run.artifact_uri.removeprefix('s3://sweep/')}/private"
        open_store("s3://sweep").write(key, PRIVATE_CONTENT)
        assert open_store("s3://sweep").read(key) == PRIVATE_CONTENT
    file_id, login = (
        find_file_id(stack),
        base64.b64encode(f"admin:{secrets['mlflow']}".encode()).decode(),
    )
    requests_by_service = {
        "volume": (
            file_id,
            create_bearer_token({"fid": file_id}, f"{secrets['jwt']}signing.read"),
            PRIVATE_CONTENT,
        ),
        "mlflow": (
            f"get-artifact?path=private&run_uuid={run.run_id}",
            f"Basic {login}",
            PRIVATE_CONTENT,
        ),
        "dashboard": ("api/jobs/", f"Bearer {secrets['ray']}", b"[]"),
    }
    for name, (path, authorization, content) in requests_by_service.items():
        assert fetch_url(ports[name], path, authorization) == content, name
        assert fetch_url(ports[name], path) in (401, 403), name
    assert fetch_url(ports["s3"], f"sweep/{key}") == 403
    # HTTP is disabled on these two ports. They would otherwise return the object and its volume.
    assert fetch_url(ports["filer"], f"buckets/sweep/{key}") in (401, 404)
    assert fetch_url(ports["master"], f"dir/lookup?volumeId={file_id.partition(',')[0]}") == 404


def test_stack_requires_authentication_and_down_stops_only_its_processes(users):
    has_servers = find_installed("weed") and find_installed("postgres")
    skip_unless(has_servers, "SeaweedFS with PostgreSQL (`make servers`)")
    user = users()
    home = user.directory / "home"
    LocalStack(home, use_default_ports=False)
    unrelated_process = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    try:
        user.start("python", "-m", "infra.stack", "up").wait_for_exit()
        stack = LocalStack(home)
        roots = [stack.get_process(name) for name in SERVICES]
        processes = [process for root in roots for process in (root, *root.children(True))]
        sockets = [socket for process in processes for socket in process.net_connections("tcp")]
        listening_ips = [
            socket.laddr.ip.removeprefix("::ffff:")
            for socket in sockets
            if socket.status == "LISTEN"
        ]
        assert len(listening_ips) > 12 and all(
            ipaddress.ip_address(ip).is_loopback for ip in listening_ips
        )
        command_lines = " ".join(
            argument for process in processes for argument in process.cmdline()
        )
        assert not any(secret in command_lines for secret in stack.secrets.values())
        assert (home / "stack").stat().st_mode & 0o077 == 0
        output = user.start("python", "-m", "infra.stack", "env").wait_for_exit().log
        assert f"RAY_AUTH_TOKEN={stack.secrets['ray']}" in output
        assert_credentials_are_required(user, stack)
    finally:
        user.start("python", "-m", "infra.stack", "down").wait_for_exit()
        is_unrelated_process_alive = unrelated_process.poll() is None
        unrelated_process.kill()
    assert is_unrelated_process_alive
    _, remaining = psutil.wait_procs(processes, 3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining)
