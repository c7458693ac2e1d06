"""Takes the place of the NIXL library, under vLLM's own connector. It pulls, on one machine.

A read copies between two servers' KV files, and takes as long as the profile's KV would on its
link. Reads into one server share that link. Notices go over Unix sockets. A peer's name is its
folder. The names of methods, and of a read's fields, are those that the connector asks for.
"""

import json
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass

import numpy

from loadtests.timed.plugin import memory
from loadtests.timed.settings import Settings

_ITSELF = "NIXL_INIT_AGENT"


@dataclass
class Blocks:
    peer: str
    rows: numpy.ndarray


@dataclass
class Read:
    ours: Blocks
    into: list
    theirs: Blocks
    source: list
    notice: bytes
    totalBytes: int
    descCount: int
    state: str = "PROC"
    # In microseconds.
    xferDuration: float = 0.0
    postDuration: float = 0.0


class Agent:
    def __init__(self, name, config):
        self._settings = Settings.from_environment()
        # Each one's KV, and the address that it has in its own process.
        self._peers = {}
        self._notices, self._free_at = deque(), 0.0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def register_memory(self, *args, **kwargs):
        own = memory.mapped(self._settings.folder)
        self._peers[_ITSELF] = own, own.ctypes.data
        self._socket.bind(f"{self._settings.folder}/link")
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while True:
            self._notices.append(self._socket.recv(2**16))

    def get_new_notifs(self):
        return {"": [self._notices.popleft() for _ in range(len(self._notices))]}

    def send_notif(self, peer, notif_msg):
        self._socket.sendto(notif_msg, socket.MSG_DONTWAIT, f"{peer}/link")

    def get_agent_metadata(self):
        return json.dumps([self._settings.folder, self._peers[_ITSELF][1]]).encode()

    def add_remote_agent(self, metadata):
        folder, address = json.loads(metadata)
        self._peers[folder] = memory.mapped(folder), address
        return folder

    def prep_xfer_dlist(self, peer, rows, mem_type):
        ((address, length, _, stride, count),) = rows.tolist()
        kv, base = self._peers[peer]
        return Blocks(peer, kv[address - base :][: stride * count].reshape(count, -1)[:, :length])

    def make_prepped_xfer(self, operation, ours, into, theirs, source, notif_msg):
        if operation != "READ":
            raise NotImplementedError("timed vLLM only pulls KV")
        size = self._settings.real_bytes(len(into) * ours.rows.shape[1])
        return Read(ours, into, theirs, source, notif_msg, size, len(into))

    def transfer(self, read):
        now, profile, dilation = time.monotonic(), self._settings.profile, self._settings.dilation
        start = max(now + profile.transfer_setup_ms / 1000 * dilation, self._free_at)
        self._free_at = start + read.totalBytes / (profile.link_gb_per_s * 1e9) * dilation
        read.xferDuration = (self._free_at - now) * 1e6
        threading.Timer(self._free_at - now, self._finish, [read]).start()

    def _finish(self, read):
        read.ours.rows[read.into] = read.theirs.rows[read.source]
        try:
            self.send_notif(read.theirs.peer, read.notice)
        except OSError:
            read.state = "ERR"  # The peer has died, though its file is still there.
        else:
            read.state = "DONE"

    def check_xfer_state(self, read):
        return read.state

    def get_xfer_telemetry(self, read):
        return read

    def _agree(self, *args, **kwargs):
        return True

    get_reg_descs = deregister_memory = check_remote_metadata = remove_remote_agent = _agree
    release_xfer_handle = release_dlist_handle = _agree
