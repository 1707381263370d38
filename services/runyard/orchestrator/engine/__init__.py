"""The log, leases and scheduling: all that lets a run outlive its process."""
