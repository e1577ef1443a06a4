"""What the gateway records for its operators: metrics, logs and spans."""
