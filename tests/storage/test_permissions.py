"""The evaluation of permissions agrees with the kernel's."""

import os
import random
import struct

import pytest

from tests.support.daemon import run_checked
from watcher.storage.local import LocalStorage
from watcher.storage.permissions import ACL_ATTRIBUTE, User

USER = User(4001, frozenset({5001, 5002}))
UNDEFINED_ID = 0xFFFFFFFF


def make_random_acl(generator):
    """Return an ACL with one named user and one named group."""
    user_id, group_id = generator.choice([4001, 4002]), generator.choice([5002, 5003])
    qualifiers_by_tag = {1: None, 2: user_id, 4: None, 8: group_id, 16: None, 32: None}
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", tag, generator.randrange(8), qualifier or UNDEFINED_ID)
        for tag, qualifier in qualifiers_by_tag.items()
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_permissions_match_kernel(tmp_path):
    generator, paths = random.Random(0), [tmp_path / str(index) for index in range(400)]
    tmp_path.chmod(0o755)
    for path in paths:
        path.touch()
        os.chown(path, generator.choice([4001, 4002, 4002]), generator.choice([5001, 5003]))
        path.chmod(generator.randrange(0o1000))
        if generator.random() < 0.7:
            os.setxattr(path, ACL_ATTRIBUTE, make_random_acl(generator))

    script = 'for name in *; do if test -r "$name"; then echo "$name"; fi; done'
    credentials = {"user": USER.id, "group": 5001, "extra_groups": [5002]}
    expected_names = set(run_checked("bash", "-c", script, cwd=tmp_path, **credentials).split())

    storage = LocalStorage()
    permissions = {path.name: storage.get_permissions(storage.stat(str(path))) for path in paths}
    names = {name for name in permissions if permissions[name].allows(USER, os.R_OK)}
    assert names == expected_names
