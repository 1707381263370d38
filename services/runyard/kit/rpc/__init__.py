"""gRPC: serving RPCs and calling peers."""
