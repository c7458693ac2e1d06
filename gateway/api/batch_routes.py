"""OpenAI's /v1/files and /v1/batches."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from gateway.api.batch_host import CLASS
from gateway.api.file_form import MOST_OTHER_BYTES, FileForm
from gateway.api.replies import json_response
from gateway.api.shared import ApiState
from gateway.batches import shapes
from gateway.batches.files import MOST_FILES, ContentLost, Files, Upload, too_large
from gateway.batches.objects import StoreError
from gateway.batches.queue import Entry
from gateway.batches.records import BATCH_ID, FILE_ID, Batch, End, File, new_id, now
from gateway.batches.service import Batches
from gateway.errors import Refusal, bad_request
from gateway.http.uploads import declared_size, pieces_of, read_upload
from gateway.http.wire import WIRE

_SENT_AT_ONCE = 256 * 1024


def batch_routes(api: ApiState) -> APIRouter:
    router = APIRouter(prefix="/v1")
    if batches := api.batches:
        _add_files(router, api, batches.files)
        _add_batches(router, api, batches)
        return router

    async def off() -> Response:
        raise Refusal(404, "The Batch API is off; --batch-store turns it on.", "bad_route")

    for path in ("/files", "/batches", "/files/{rest:path}", "/batches/{rest:path}"):
        router.add_api_route(path, off, methods=["GET", "POST", "DELETE"])
    return router


def _add_files(router: APIRouter, api: ApiState, files: Files) -> None:
    tenant_of = partial(_tenant_of, api)

    @router.post("/files")
    async def create_file(request: Request) -> Response:
        tenant = tenant_of(request)
        api.require_open()
        async with files.transfers[tenant]:
            file = await _receive(
                request, files, tenant, api.services.settings.timeouts.request_body
            )
        return json_response(shapes.show_file(file))

    @router.get("/files")
    async def list_files(request: Request) -> Response:
        tenant, query = tenant_of(request), request.query_params
        most, after = _limit(request, MOST_FILES, MOST_FILES), query.get("after")
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise bad_request("order must be asc or desc.", "order")
        if after and not FILE_ID.fullmatch(after):
            raise bad_request("after must be a file's id.", "after")
        # By id, so that a script may delete each page's files before it asks for the next.
        found = [
            file
            for file in (await files.all_of(tenant))[:: 1 if order == "asc" else -1]
            if query.get("purpose") in (None, "", file.purpose)
            and (not after or (file.id > after if order == "asc" else file.id < after))
        ]
        return json_response(
            shapes.show_list([*map(shapes.show_file, found[:most])], len(found) > most)
        )

    @router.get("/files/{file_id}")
    async def show_file(request: Request, file_id: str) -> Response:
        return json_response(shapes.show_file(await files.find(tenant_of(request), file_id)))

    @router.get("/files/{file_id}/content")
    async def show_content(request: Request, file_id: str) -> Response:
        return _Content(files, await files.find(tenant_of(request), file_id))

    @router.delete("/files/{file_id}")
    async def delete_file(request: Request, file_id: str) -> Response:
        file = await files.find(tenant_of(request), file_id)
        await files.delete(file.tenant, file.id)
        return json_response({"id": file.id, "object": "file", "deleted": True})


def _add_batches(router: APIRouter, api: ApiState, batches: Batches) -> None:
    registry, settings, tenant_of = batches.registry, batches.settings, partial(_tenant_of, api)

    def shown(entry: Entry, end: End | None) -> shapes.Json:
        key = batches.host.key(entry.batch.tenant, entry.batch.key)
        return shapes.show_batch(entry, end, key is not None)

    @router.post("/batches")
    async def create_batch(request: Request) -> Response:
        tenant = (key := api.keys.find(request.headers)).tenant.name
        api.require_open()
        if batches.host.key(tenant, key.shown) is None:
            raise Refusal(403, f"This key may not use the class {CLASS}.", "class_not_allowed")
        declared_size(request.headers, MOST_OTHER_BYTES)
        seconds = api.services.settings.timeouts.request_body
        data = await read_upload(request.receive, request.scope[WIRE], MOST_OTHER_BYTES, seconds)
        asked = shapes.read_asked(data)
        window = shapes.window_seconds(asked.completion_window, settings)
        file = await batches.files.find(tenant, asked.input_file_id)
        if file.purpose != "batch":
            raise bad_request("The input file's purpose must be batch.", "input_file_id")
        batch = Batch(
            id=new_id("batch_"),
            tenant=tenant,
            key=key.shown,
            endpoint=asked.endpoint,
            input=file,
            completion_window=asked.completion_window,
            created_at=(moment := int(now())),
            expires_at=moment + window,
            keep_results=shapes.seconds_kept(asked.output_expires_after, settings),
            metadata=asked.metadata,
        )
        await registry.add(batch)
        batches.look_now()
        return json_response(shown(Entry(batch), None))

    @router.get("/batches")
    async def list_batches(request: Request) -> Response:
        tenant, after = tenant_of(request), request.query_params.get("after")
        if after and not BATCH_ID.fullmatch(after):
            raise bad_request("after must be a batch's id.", "after")
        found, has_more = await registry.page(tenant, after, _limit(request, 20, 100))
        return json_response(shapes.show_list([shown(*each) for each in found], has_more))

    @router.get("/batches/{batch_id}")
    async def show_batch(request: Request, batch_id: str) -> Response:
        return json_response(shown(*await registry.find(tenant_of(request), batch_id)))

    @router.post("/batches/{batch_id}/cancel")
    async def cancel_batch(request: Request, batch_id: str) -> Response:
        standing = await registry.cancel(tenant_of(request), batch_id)
        batches.look_now()
        return json_response(shown(*standing))


def _tenant_of(api: ApiState, request: Request) -> str:
    return api.keys.find(request.headers).tenant.name


def _limit(request: Request, usual: int, most: int) -> int:
    given = request.query_params.get("limit", str(usual)).strip()
    if not (len(given) < 10 and given.isdecimal() and 1 <= int(given) <= most):
        raise bad_request(f"limit must be a whole number from 1 to {most}.", "limit")
    return int(given)


async def _receive(request: Request, files: Files, tenant: str, seconds: float) -> File:
    settings, form = files.settings, FileForm(request.headers.get("content-type", ""))
    most = settings.file_bytes + MOST_OTHER_BYTES
    if (declared := declared_size(request.headers, 2**63)) > most:
        raise too_large(settings)
    upload = Upload(files, tenant, await files.require_room(tenant, declared - MOST_OTHER_BYTES, 1))
    try:
        async for piece in form.file_in(pieces_of(request.receive, most, seconds)):
            await upload.add(piece)
        if (form.get("purpose") or "").lower() != "batch":
            raise bad_request(
                "purpose must be batch. The gateway stores no other files.", "purpose"
            )
        anchor, keep = form.get("expires_after[anchor]"), form.get("expires_after[seconds]")
        expiry = shapes.expiry_in_form(anchor, keep)
        return await upload.finish(form.filename, shapes.seconds_kept(expiry, settings))
    except BaseException:
        await upload.abandon()
        raise


class _Content(Response):
    """It has a length, so a client can tell when the store has failed half-way."""

    def __init__(self, files: Files, file: File) -> None:
        headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
        super().__init__(None, 200, headers, "application/octet-stream")
        self._files, self._file = files, file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire, transfers = scope[WIRE], self._files.transfers[self._file.tenant]
        async with transfers, aclosing(self._files.content(self._file)) as parts:
            try:
                async for piece in _in_pieces(parts):
                    if wire.is_closing():
                        return
                    if not wire.has_answered:
                        head = {"status": 200, "headers": self.raw_headers}
                        await send({"type": "http.response.start"} | head)
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except (ContentLost, StoreError) as error:
                if wire.has_answered:
                    wire.close()
                    return
                if isinstance(error, StoreError):
                    raise
                raise Refusal(
                    404, "That file's content is no longer stored.", "not_found"
                ) from None
        await send({"type": "http.response.body"})


async def _in_pieces(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for part in parts:
        for start in range(0, len(part), _SENT_AT_ONCE):
            yield part[start : start + _SENT_AT_ONCE]
            await asyncio.sleep(0)
