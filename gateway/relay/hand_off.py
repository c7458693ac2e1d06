"""The one way in which KV moves, for a hand-off, a migration and a pull alike.

An *export* leg asks the backend that has the KV for one more token, and earns a lease. The next
leg claims that lease on another backend, which *imports* the KV.
"""

from collections.abc import Callable
from random import getrandbits

import msgspec

from gateway.apis import Api
from gateway.backends.connectors.base import Connector, Lease
from gateway.backends.legs import Json, Leg, Purpose
from gateway.relay.commands import Command, FreeLease, NoteLease


class HandOff:
    def __init__(self, emit: Callable[[Command], None]) -> None:
        # KV that waits for the next leg, until that leg has read it.
        self.lease: Lease | None = None
        # The last leg was an export, and has given all that it will.
        self.has_exported = False
        # If not, an answer's very first token is made again by its decoder.
        self.keeps_first_token = True
        self._emit = emit
        self._export: tuple[Connector, str, str] | None = None

    @property
    def exporter(self) -> str:
        """The backend on which an export is under way, if one is."""
        return self._export[1] if self._export else ""

    def leg(
        self, purpose: Purpose, backend: str, api: Api, fields: Json, exporter: Connector | None
    ) -> Leg:
        """With `exporter` it asks for a lease. It claims the one that is waiting, if any."""
        lease = self.lease
        # vLLM keys a request by this id, so each leg has its own, unless its lease names one.
        leg_id = (lease and lease.leg_id) or f"{api.id_prefix}{getrandbits(128):032x}"
        self._export, self.has_exported = (exporter, backend, leg_id) if exporter else None, False
        if params := exporter.export_params(leg_id) if exporter else lease and lease.params:
            fields["kv_transfer_params"] = params | fields.get("kv_transfer_params", {})
            fields |= {api.id_field: leg_id} if api.id_field else {}
        data, headers = msgspec.json.encode(fields), {"x-request-id": leg_id}
        return Leg(purpose, api.path, data, backend, headers=headers, claims_lease=bool(lease))

    def export_ended(self, last: Json, hit_limit: bool) -> None:
        """Takes the export's last chunk, or its whole answer."""
        assert self._export
        (connector, backend, leg_id), self._export = self._export, None
        self.has_exported = True
        self.lease = connector.lease(backend, leg_id, last.get("kv_transfer_params"), hit_limit)
        if self.lease:
            self._emit(NoteLease(self.lease))

    def leave_to_importer(self) -> None:
        """The importer has read the KV, or may yet read it, and gives the lease back itself."""
        self.lease = None

    def give_back(self) -> None:
        if self.lease:
            self._emit(FreeLease(self.lease))
        self.lease = self._export = None
