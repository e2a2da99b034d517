"""The socket beside the database, and who may be at its other end."""

import array
import os
import pwd
import socket
import stat
import struct
from pathlib import Path
from typing import NamedTuple

_SO_PEERGROUPS = 59
_MOST_GROUP_BYTES = 1024  # Python reads no longer option
_MODE = 0o660


class Peer(NamedTuple):
    pid: int
    uid: int
    groups: frozenset[int]


def socket_path(database: Path) -> Path:
    database = Path(os.path.realpath(database))
    return database.with_name(f"{database.name}.sock")


def peer_of(connection: socket.socket) -> Peer:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, gid = struct.unpack("iII", credentials)
    try:
        packed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MOST_GROUP_BYTES)
        groups = list(array.array("I", packed))
    except OSError:  # it is in over 256 groups, or the kernel is older than 4.13
        try:
            groups = os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
        except KeyError:
            groups = []
    return Peer(pid, uid, frozenset({gid, *groups}))


def is_of_team(peer: Peer, database: os.stat_result) -> bool:
    """Root, the database's owner, and its group if the group may read it."""
    in_group = database.st_gid in peer.groups and bool(database.st_mode & stat.S_IRGRP)
    return in_group or peer.uid in (0, database.st_uid)


def listen(database: Path) -> socket.socket:
    """Only with the socket's lock held, since it replaces a socket that is there."""
    path, listener = socket_path(database), socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():
            path.unlink()
        listener.bind(str(path))
        # Others may write to the folder, so do not follow a link that has taken its place.
        handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(handle).st_mode):
                raise OSError("another file took its place")
            own = Path(f"/proc/self/fd/{handle}")
            os.chown(own, -1, database.stat().st_gid)
            own.chmod(_MODE)
        finally:
            os.close(handle)
        listener.listen()
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener
