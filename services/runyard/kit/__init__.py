"""What every service shares: settings, identity, errors, gRPC, SQL, the bus and telemetry."""
