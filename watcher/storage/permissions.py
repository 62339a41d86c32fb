"""POSIX file permissions, evaluated for a user other than that of this process."""

import struct
from enum import IntEnum
from typing import NamedTuple

ACL_ATTRIBUTE = "system.posix_acl_access"

_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")  # Tag, permission bits, and user or group ID.


class _AclTag(IntEnum):
    """From linux/posix_acl.h. The mode repeats the entries of the other tags."""

    USER = 0x02
    OWNING_GROUP = 0x04
    GROUP = 0x08


class User(NamedTuple):
    """An unprivileged Unix user."""

    id: int
    group_ids: frozenset[int] = frozenset()


class Permissions(NamedTuple):
    """Who may access a file or directory. The defaults deny everyone."""

    owner_id: int = 0
    group_id: int = 0
    mode: int = 0
    acl: bytes = b""  # The value of `ACL_ATTRIBUTE`.

    def allows(self, user: User, access_bits: int) -> bool:
        """Return whether Linux grants `user` all of `access_bits`, such as `os.R_OK`."""
        return any(bits & access_bits == access_bits for bits in self._get_applicable_bits(user))

    def _get_applicable_bits(self, user: User) -> list[int]:
        """Return the entries of the first class that matches: owner, named user, group or other."""
        if user.id == self.owner_id:
            return [self.mode >> 6]
        mask = self.mode >> 3 & 0o7
        entries = [(_AclTag.OWNING_GROUP.value, mask, 0)]
        if self.acl and mask:  # Linux ignores an ACL whose mask is empty.
            entries = list(_ACL_ENTRY.iter_unpack(self.acl[_ACL_HEADER_BYTES:]))
        user_bits, group_bits = [], []
        for tag, bits, qualifier in entries:
            if tag == _AclTag.USER and qualifier == user.id:
                user_bits.append(bits & mask)
            elif tag in (_AclTag.OWNING_GROUP, _AclTag.GROUP):
                group_id = qualifier if tag == _AclTag.GROUP else self.group_id
                if group_id in user.group_ids:
                    group_bits.append(bits & mask)
        return user_bits or group_bits or [self.mode]
