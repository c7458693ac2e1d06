"""The settings of the Batch API."""

import re
from typing import Annotated

from pydantic import AfterValidator

from gateway.config.values import Count, Duration, Section


def _store(value: str) -> str:
    value = value.strip().removeprefix("file://")
    if not value or "\0" in value:
        raise ValueError("must be a folder, or s3://BUCKET/PREFIX")
    # Each of these would otherwise make a folder of that name, and keep prompts in it.
    if value.lower() in ("off", "none", "false", "true"):
        raise ValueError("must be a folder, not a word for on or off; to have none, leave it out")
    if re.search(r"^~|\$[\w{(]", value):
        raise ValueError("must be a folder's full path; ~ and $NAME are not expanded")
    if "://" not in value and not value.lower().startswith("s3:"):
        return value
    if not (url := re.fullmatch(r"[sS]3://([\w.-]+(/[\w=-][\w.=-]*)*)/?", value, re.ASCII)):
        raise ValueError(
            "must be a folder, or s3://BUCKET/PREFIX; "
            "give S3's address and keys in AWS_ENDPOINT_URL and the other AWS_* variables"
        )
    return f"s3://{url[1]}"


class BatchSettings(Section):
    store: Annotated[str, AfterValidator(_store)] | None = None
    file_bytes: Count = 200 * 2**20
    # For each tenant.
    quota_bytes: Count = 10 * 2**30
    keep: Duration = 30 * 86400.0
    shortest_window: Duration = 3600.0
    # A replica that has been silent for this long loses its batches.
    takeover: Duration = 15.0
