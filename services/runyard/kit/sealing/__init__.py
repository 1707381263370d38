"""Secrets at rest. A data key seals each one, and the mesh secret wraps the data keys.

Keep a sealed value in a binary column whose name starts with `sealed_`, in a table with a primary key. That name is
how a rotation finds it, whichever service or release owns the table.
"""

from runyard.kit.sealing.keyring import Keyring
from runyard.kit.sealing.opening import open_keyring, seal_migrated
from runyard.kit.sealing.rotation import rotate

__all__ = ["Keyring", "open_keyring", "rotate", "seal_migrated"]
