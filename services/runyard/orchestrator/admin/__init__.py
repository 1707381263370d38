"""Keys, sign-in, the audit log and erasure."""

from runyard.orchestrator.admin.servicer import AdminServicer

__all__ = ["AdminServicer"]
