# For loadtests/goodput.py. smg takes each of the two engines to hold 64 requests, and they hold 16.
# A class that sends nothing reserves the difference.
classes:
  system: {reserved_floor: 96, reserved_per_slot: 0, queue_size: 64, queue_timeout_secs: 30, starvation_threshold_secs: 5, can_preempt: false}
  interactive: {reserved_floor: 2, reserved_per_slot: 0, queue_size: 256, queue_timeout_secs: 30, starvation_threshold_secs: 5, can_preempt: false}
  bulk: {reserved_floor: 0, reserved_per_slot: 0, queue_size: 1024, queue_timeout_secs: 30, starvation_threshold_secs: 120, can_preempt: false}
