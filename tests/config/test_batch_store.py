"""A batch store is made only where it was meant to be, and stands in the way of nothing else."""

import shutil

import pytest

from gateway.app.preflight import preflight
from gateway.config import Settings, validate
from gateway.errors import UsageError


def settings(**batches):
    return validate(Settings, {"batches": batches})


@pytest.mark.parametrize(
    ("store", "problem"),
    [
        *((word, "a word for on or off") for word in ("off", "None", "false", "true")),
        *((path, "not expanded") for path in ("~/batches", "$DATA/batches", "/a/${POD}", "$(DIR)")),
        *((url, "s3://BUCKET") for url in ("s3:bucket", "S3:/bucket/prefix")),
    ],
)
def test_what_only_looks_like_a_folder_is_refused(store, problem):
    with pytest.raises(UsageError, match=rf"batches\.store: .*{problem}"):
        settings(store=store)


def test_files_may_be_kept_for_days():
    assert settings(keep="7d").batches.keep == 7 * 24 * 3600


def test_a_store_that_fails_stops_a_start_but_no_reload(tmp_path):
    folder = tmp_path / "store"
    preflight(settings(store=str(folder)))
    shutil.rmtree(folder)
    folder.touch()
    preflight(settings(store=str(folder)))
    with pytest.raises(UsageError, match=r"batches\.store: cannot be used"):
        preflight(settings(store=str(folder / "other")))
