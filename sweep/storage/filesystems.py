"""The properties of a mounted file system that decide how SQLite can be used on it."""

from dataclasses import dataclass
from pathlib import Path

import psutil

_LOCAL_TYPES = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "zfs", "f2fs"),
    *("tmpfs", "overlay", "apfs", "hfs"),
}
_LOCAL_LOCK_OPTIONS = {
    *("nolock", "local_lock=all", "local_lock=posix"),  # NFS
    *("localflock", "noflock"),  # Lustre
    "nobrl",  # SMB
}


@dataclass(frozen=True)
class Mount:
    """A mounted file system."""

    path: Path
    filesystem_type: str
    options: frozenset[str]

    @property
    def is_local(self) -> bool:
        """Whether the type is known to be a local one. Any other may be shared between hosts."""
        return self.filesystem_type in _LOCAL_TYPES

    @property
    def local_lock_options(self) -> list[str]:
        """The mount options that hide this host's file locks from other hosts."""
        return sorted(self.options & _LOCAL_LOCK_OPTIONS)


def find_mount(path: Path) -> Mount:
    """Return the mount that contains `path`, which need not exist."""
    resolved_path = path.resolve()
    mounts = [
        Mount(Path(entry.mountpoint), entry.fstype, frozenset(entry.opts.split(",")))
        for entry in psutil.disk_partitions(all=True)
        if resolved_path.is_relative_to(entry.mountpoint)
    ]
    unknown_mount = Mount(Path("/"), "unknown", frozenset())  # A chroot lists no root mount.
    # Of several mounts at one path, such as autofs and then NFS, the last is the visible one.
    return max(reversed(mounts), key=lambda mount: len(mount.path.parts), default=unknown_mount)
