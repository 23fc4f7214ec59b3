"""The SQLite database of annotated images, with a thumbnail, boxes and one retrieval feature for each."""

import hashlib
import logging
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kod_proposals.codecs.image import decode_image, encode_image
from kod_proposals.core.array_types import BgrImage, Boxes, FloatArray
from kod_proposals.core.boxes import clip_boxes, to_boxes
from kod_proposals.core.sqlite_format import SqliteFormat
from kod_proposals.errors import InputError
from kod_proposals.proposing.transfer.retrieval_features import (
    compute_retrieval_feature,
    get_feature_model_name,
    make_thumbnail,
)

DATABASE_FORMAT = SqliteFormat("a database from `kod index`", b"kodi", 2)
SCHEMA = """
CREATE TABLE settings (feature TEXT, model TEXT);
CREATE TABLE images (digest BLOB UNIQUE, boxes BLOB, feature BLOB, thumbnail BLOB);
"""
BOX_DTYPE = "<f4"
FEATURE_DTYPE = "<f2"
DEFAULT_FEATURE_NAME = "deep"
# Frozen: format 1 has no column `settings.model`. One network made all its deep features, and no other feature had one.
FORMAT_1_MODEL_NAMES = {"deep": "1e34eb5337c528f6"}

log = logging.getLogger(__name__)


class _FeatureMetadata(NamedTuple):
    feature_name: str
    model_name: str  # The network that computed the features, or "" if they need none.


class _ImageRow(NamedTuple):
    digest: bytes
    boxes: bytes
    feature: bytes
    thumbnail: bytes


class TransferDatabase:
    """Reads a database. Boxes and features are loaded at once, and thumbnails on demand from any thread.

    `boxes` holds each image's boxes in normalised coordinates. `features` is (N, D) float32, with one unit vector of
    the type `feature_name` for each image.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        DATABASE_FORMAT.check_header(path)
        with _translate_errors(path):
            self._connection = sqlite3.connect(path.absolute(), check_same_thread=False)
            if not DATABASE_FORMAT.read_version(self._connection, path):
                raise InputError(f"{path} is empty")
            self.feature_name, model_name = _read_metadata(self._connection)
            rows = self._connection.execute("SELECT digest, boxes FROM images ORDER BY rowid").fetchall()
            self._digests = [digest for digest, _ in rows]
            self.boxes = [to_boxes(np.frombuffer(blob, BOX_DTYPE)) for _, blob in rows]
            self.features = self._read_features(model_name)

    def read_thumbnail(self, index: int) -> BgrImage:
        """Return the thumbnail of the image at `index`."""
        with self._lock, _translate_errors(self._path):
            cursor = self._connection.execute("SELECT thumbnail FROM images WHERE digest = ?", (self._digests[index],))
            (jpeg,) = cursor.fetchone()
        return _decode_thumbnail(jpeg, self._path)

    def _read_features(self, model_name: str) -> FloatArray:
        """Return the stored features, or recompute them from the thumbnails if `model_name` is not the current one."""
        if model_name == get_feature_model_name(self.feature_name):
            rows = self._connection.execute("SELECT feature FROM images ORDER BY rowid")
            blobs = (blob for (blob,) in rows)
        else:
            log.warning(
                "%s is from another network, so its features are recomputed; `kod index` saves them", self._path
            )
            rows = self._connection.execute("SELECT thumbnail FROM images ORDER BY rowid")
            blobs = (_compute_feature_blob(_decode_thumbnail(jpeg, self._path), self.feature_name) for (jpeg,) in rows)
        return np.array([np.frombuffer(blob, FEATURE_DTYPE) for blob in blobs], np.float32)


def add_images(path: Path, images: Iterable[tuple[BgrImage, Boxes]], feature_name: str | None) -> tuple[int, int]:
    """Add images with their boxes in pixels, in one transaction. An image that is already stored gets the new boxes.

    The database is created if necessary. A `feature_name` of None selects the database's own, or the default.
    Return the number of images written, and the number that the database then holds.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    existed = path.exists()
    if existed:
        DATABASE_FORMAT.check_header(path)
    try:
        with _translate_errors(path), closing(sqlite3.connect(path.absolute())) as connection:
            stored_feature_name = _begin_update(connection, path, feature_name)
            rows = (_make_image_row(image, boxes, stored_feature_name) for image, boxes in images if len(boxes))
            added_count = connection.executemany("INSERT OR REPLACE INTO images VALUES (?, ?, ?, ?)", rows).rowcount
            if not added_count:
                raise InputError("there is no readable image with an annotated object")
            connection.commit()
            (total_count,) = connection.execute("SELECT count(*) FROM images").fetchone()
            return added_count, total_count
    finally:
        # A rollback of the first transaction leaves an empty file.
        if not existed and path.exists() and not path.stat().st_size:
            path.unlink()


def _begin_update(connection: sqlite3.Connection, path: Path, feature_name: str | None) -> str:
    """Begin a transaction, and create or migrate the database in it. Return the name of the database's feature."""
    version = DATABASE_FORMAT.read_version(connection, path)
    if version:
        connection.execute("BEGIN")
    else:
        connection.executescript(f"BEGIN; {DATABASE_FORMAT.make_header_pragmas()} {SCHEMA}")
        connection.execute("INSERT INTO settings VALUES (?, '')", (feature_name or DEFAULT_FEATURE_NAME,))
    metadata = _read_metadata(connection)
    if feature_name not in (None, metadata.feature_name):
        raise InputError(f"{path} holds {metadata.feature_name} features, not {feature_name}; choose another file")
    if version == 1:
        connection.execute("ALTER TABLE settings ADD COLUMN model TEXT")
        connection.execute(f"PRAGMA user_version = {DATABASE_FORMAT.version}")
    current_model_name = get_feature_model_name(metadata.feature_name)
    if metadata.model_name != current_model_name:
        _recompute_stored_features(connection, path, metadata.feature_name)
    connection.execute("UPDATE settings SET model = ?", (current_model_name,))
    return metadata.feature_name


def _recompute_stored_features(connection: sqlite3.Connection, path: Path, feature_name: str) -> None:
    for (row_id,) in connection.execute("SELECT rowid FROM images").fetchall():
        (jpeg,) = connection.execute("SELECT thumbnail FROM images WHERE rowid = ?", (row_id,)).fetchone()
        blob = _compute_feature_blob(_decode_thumbnail(jpeg, path), feature_name)
        connection.execute("UPDATE images SET feature = ? WHERE rowid = ?", (blob, row_id))


def _read_metadata(connection: sqlite3.Connection) -> _FeatureMetadata:
    feature_name, *later_columns = connection.execute("SELECT * FROM settings").fetchone()
    model_name = later_columns[0] if later_columns else FORMAT_1_MODEL_NAMES.get(feature_name, "")
    return _FeatureMetadata(feature_name, model_name)


def _make_image_row(image: BgrImage, boxes: Boxes, feature_name: str) -> _ImageRow:
    thumbnail = make_thumbnail(image)
    normalised_boxes = clip_boxes(boxes / np.tile(image.shape[1::-1], 2), 1, 1)
    has_area = normalised_boxes[:, 2:].min(1) > 0
    return _ImageRow(
        digest=hashlib.sha256(thumbnail.data).digest(),
        boxes=normalised_boxes[has_area].astype(BOX_DTYPE).tobytes(),
        feature=_compute_feature_blob(thumbnail, feature_name),
        thumbnail=encode_image(thumbnail, ".jpg"),
    )


def _compute_feature_blob(thumbnail: BgrImage, feature_name: str) -> bytes:
    return compute_retrieval_feature(thumbnail, feature_name).astype(FEATURE_DTYPE).tobytes()


def _decode_thumbnail(jpeg: bytes, path: Path) -> BgrImage:
    return decode_image(np.frombuffer(jpeg, np.uint8), f"a thumbnail in {path}")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert the errors that a corrupt database causes into an InputError that names `path`."""
    try:
        yield
    except InputError:
        raise
    except (sqlite3.DatabaseError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be used as {DATABASE_FORMAT.name}: {error}") from error
