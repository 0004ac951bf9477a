"""An archive under a prefix in S3. boto3 finds the credentials, the region and the endpoint."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from routebook.schemas.errors import InvalidInput, Refused
from routebook.store.archive.locations import ArchiveUnreachable

try:
    import boto3
    from boto3.exceptions import Boto3Error
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
except ImportError:
    raise Refused("an archive in S3 needs the extra aws: pip install '.[aws]'") from None

_CONFIG = Config(connect_timeout=5, retries={"mode": "standard", "max_attempts": 2})


class S3Prefix:
    def __init__(self, path: str) -> None:
        self.url = f"s3://{path}"
        self._bucket, _, prefix = path.partition("/")
        self._prefix = prefix and f"{prefix}/"
        if not self._bucket:
            raise InvalidInput("the archive's address has no bucket; use s3://BUCKET/PREFIX")
        with self._reaching():
            self._client = boto3.Session().client("s3", config=_CONFIG)

    def create(self) -> None:
        """Do nothing: the bucket must exist, and a prefix need not be made."""

    def sizes(self) -> dict[str, int]:
        with self._reaching():
            listing = self._client.get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
            found = [each for page in pages for each in page.get("Contents", ())]
        return {each["Key"].removeprefix(self._prefix): each["Size"] for each in found}

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            with self._reaching():
                try:
                    stored = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)
                except self._client.exceptions.NoSuchKey:
                    raise FileNotFoundError(name) from None
                file.writelines(stored["Body"].iter_chunks(1 << 20))
            file.seek(0)
            yield file

    def put(self, name: str, file: IO[bytes]) -> None:
        key = self._prefix + name
        with self._reaching():
            self._client.upload_fileobj(file, self._bucket, key)
            if self._client.head_object(Bucket=self._bucket, Key=key).get("VersionId"):
                self._delete_old_versions(key)

    def delete(self, name: str) -> None:
        key = self._prefix + name
        with self._reaching():
            if self._client.delete_object(Bucket=self._bucket, Key=key).get("DeleteMarker"):
                self._delete_old_versions(key)

    def _delete_old_versions(self, key: str) -> None:
        """Delete a key's old versions, in which a versioned bucket would keep erased content."""
        listing = self._client.get_paginator("list_object_versions")
        for page in listing.paginate(Bucket=self._bucket, Prefix=key):
            for each in page.get("Versions", ()):
                if each["Key"] == key and not each["IsLatest"]:
                    version = each["VersionId"]
                    self._client.delete_object(Bucket=self._bucket, Key=key, VersionId=version)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise ArchiveUnreachable(self.url, error) from None
