"""Signal handling for the driver, and termination of process sessions."""

import contextlib
import os
import signal
import socket

import psutil


def install_sigterm_handler() -> None:
    """Raise KeyboardInterrupt on SIGTERM, so that `ray job stop` and `sweep stop` act as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def interrupt_main_thread() -> None:
    """Send SIGTERM to this process. SIGINT would not work: a shell's background jobs ignore it."""
    os.kill(os.getpid(), signal.SIGTERM)


def kill_session(session_id: int) -> None:
    """Kill every process in the session, including orphans, except the calling process."""
    has_live_process = True
    while has_live_process:
        has_live_process = False
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.pid != os.getpid() and os.getsid(process.pid) == session_id:
                    has_live_process |= process.status() != psutil.STATUS_ZOMBIE
                    process.kill()


def is_port_in_use(host: str, port: int) -> bool:
    """Return True if a process accepts TCP connections on `host` and `port`."""
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
