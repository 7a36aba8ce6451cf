"""What /metrics reports: counts that all workers share, and the state of the store."""
