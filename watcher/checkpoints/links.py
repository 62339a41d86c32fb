"""Create and delete the hard links of one retained copy.

The daemon may be root and a job's owner may be untrusted, so a copy must not expose a file that the
owner could not read. Every operation therefore uses directory descriptors, and a copy is staged in
a private directory before its ownership passes to the owner of the original.
"""

import errno
import os
from contextlib import suppress
lazy import shutil

from watcher.checkpoints.layouts import REPORT_FILE_PATTERN, RESUME_FILE_PATTERN
from watcher.checkpoints.manifest import FilesByPath
from watcher.sources.trainer_state import STATE_FILE_NAME
from watcher.storage.base import FileVersion
from watcher.storage.local import LocalDirectory, LocalStorage, to_file_version
from watcher.text import escape_unprintable

_LOCAL_STORAGE = LocalStorage()
_STAGING_DIRECTORY_NAME = ".kept.draft"
_MODIFIED_MESSAGE = "the checkpoint was modified while it was being linked"


def is_same_file(linked_file: FileVersion, file: FileVersion | None) -> bool:
    return file is not None and (
        file.inode == linked_file.inode or file.has_same_content(linked_file)
    )


def are_files_unchanged(previous_files: FilesByPath, current_files: FilesByPath) -> bool:
    return all(
        file.has_same_content(current_files.get(path)) or REPORT_FILE_PATTERN.fullmatch(path)
        for path, file in previous_files.items()
    )


def remove_staging_directory(dir_fd: int) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(_STAGING_DIRECTORY_NAME, dir_fd=dir_fd)


def stage_links(original: LocalDirectory, validated_files: FilesByPath, dir_fd: int) -> FilesByPath:
    """Link the files that the owner of `original` can certainly read, and return the links."""
    if not are_files_unchanged(validated_files, original.files):
        raise OSError(errno.EAGAIN, _MODIFIED_MESSAGE)
    if not original.is_complete:
        message = "the checkpoint cannot be listed, or contains too many files or directories"
        raise OSError(errno.EACCES, message)
    owner_id = os.fstat(original.descriptors[""]).st_uid
    staged_directories = _stage_directories(original, owner_id, dir_fd)

    linked_files = {}
    for path, file in original.files.items():
        is_readable = owner_id in (0, file.owner_id) and os.path.dirname(path) in staged_directories
        if file.is_regular and is_readable:
            linked_files[path] = _link_file(original, file, dir_fd)
        elif RESUME_FILE_PATTERN.fullmatch(path) or path == STATE_FILE_NAME:
            message = f"{escape_unprintable(path)} is a symbolic link, or another user's file"
            raise OSError(errno.EACCES, message)
    if not are_files_unchanged({path: original.files[path] for path in linked_files}, linked_files):
        raise OSError(errno.EAGAIN, _MODIFIED_MESSAGE)
    return linked_files


def _stage_directories(original: LocalDirectory, owner_id: int, dir_fd: int) -> set[str]:
    """Create the directories of `original` that `owner_id` can enter. Return their paths."""
    staged_paths: set[str] = set()
    for path, descriptor in original.descriptors.items():
        is_parent_staged = not path or os.path.dirname(path) in staged_paths
        if is_parent_staged and owner_id in (0, os.fstat(descriptor).st_uid):
            os.mkdir(os.path.join(_STAGING_DIRECTORY_NAME, path), 0o700, dir_fd=dir_fd)
            staged_paths.add(path)
    return staged_paths


def _link_file(original: LocalDirectory, file: FileVersion, dir_fd: int) -> FileVersion:
    """Link `file` into the staging directory, and verify that it was not replaced meanwhile."""
    parent_fd, name = original.locate_file(file.path)
    link_path = os.path.join(_STAGING_DIRECTORY_NAME, file.path)
    os.link(name, link_path, src_dir_fd=parent_fd, dst_dir_fd=dir_fd, follow_symlinks=False)
    link = to_file_version(file.path, os.lstat(link_path, dir_fd=dir_fd))
    if not link.is_regular or link.owner_id != file.owner_id:
        raise OSError(errno.EAGAIN, _MODIFIED_MESSAGE)
    return link


def publish_staging_directory(name: str, dir_fd: int, original_status: os.stat_result) -> None:
    """Rename the staging directory to `name`, and transfer it to the owner of the original.

    The top directory is transferred last, so that its owner has no access until the end.
    """
    os.rename(_STAGING_DIRECTORY_NAME, name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    if original_status.st_uid != os.geteuid():
        with _LOCAL_STORAGE.open_directory(name, dir_fd=dir_fd) as copy:
            for descriptor in reversed(copy.descriptors.values()):
                os.fchown(descriptor, original_status.st_uid, original_status.st_gid)


def unlink_files(copy_name: str, linked_files: FilesByPath, dir_fd: int) -> None:
    """Delete those of `linked_files` that are in the copy, and the directories left empty."""
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        _LOCAL_STORAGE.open_directory(copy_name, dir_fd=dir_fd) as copy,
    ):
        for path, linked_file in linked_files.items():
            if is_same_file(linked_file, copy.files.get(path)):
                parent_fd, name = copy.locate_file(path)
                os.unlink(name, dir_fd=parent_fd)
        for path in reversed(copy.descriptors):
            parent_fd, name = copy.locate_file(path) if path else (dir_fd, copy_name)
            with suppress(OSError):  # A user has added files to it.
                os.rmdir(name, dir_fd=parent_fd)
