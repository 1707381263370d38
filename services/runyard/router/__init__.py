"""Model calls, with failover, prices and quotas."""
