import gzip
import shutil
from pathlib import Path

import pytest

from routebook.replay.archived_log import open_archive
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas.errors import Refused
from tests.support.system import Process

RCLONE = shutil.which("rclone", path=Path(__file__).parents[2] / ".tools/rclone/bin")
URL = "s3://audit/help desk"

pytestmark = pytest.mark.skipif(not RCLONE, reason="no S3 server; run scripts/install-s3-server")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A real S3 server with the bucket `audit`, and dummy keys that reach nothing else."""
    (tmp_path / "s3/audit").mkdir(parents=True)
    words = [RCLONE, "serve", "s3", tmp_path / "s3", "--addr", "127.0.0.1:0"]
    words += ["--auth-key", "dummy,dummy-secret", "--config", "", "--dir-cache-time", "0s"]
    with Process([*words, "--cache-dir", tmp_path / "cache"], tmp_path / "s3.log") as server:
        settings = {
            "AWS_ENDPOINT_URL_S3": server.wait_for(r"http://127\.0\.0\.1:\d+")[0],
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            monkeypatch.delenv(name, raising=False)
        yield server


async def test_an_archive_in_s3_is_written_read_and_erased(desk, s3, tmp_path):
    stored = tmp_path / "s3/audit/help desk"
    await desk.ask("a", "b")
    with pytest.raises(Refused, match="s3://absent cannot be reached"):
        await desk.archive("s3://absent")
    assert (await desk.archive(URL)).coordinator_problem is None

    await desk.book.erase("a")
    text = gzip.decompress(next(stored.glob("*.content.gz")).read_bytes())
    assert (b"secret-a." in text, b"secret-b." in text) == (False, True)
    for source in (LiveLog(desk.bus), open_archive(Path(URL))):  # as --from gives it
        report = await verify(source)
        assert (report.problems, report.content.checked, report.content.erased) == ([], 2, 2)

    (log := next(stored.glob("*.log.gz"))).unlink()
    assert log.name in (await verify(open_archive(URL))).problems[0].message
    s3.kill()
    with pytest.raises(Refused, match="cannot be reached"):
        await desk.book.erase("b")
