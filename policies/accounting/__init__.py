"""What engines did, by their own counters, and what it would have cost without speculation.

    work → baselines, comparisons → ledger

The speedup is a ratio of capacity: the time that plain engines would have needed for the same
prompts and answers, each holding as many requests at once as the pool's engines did on average,
over the time that the pool took. Every stretch of work is priced once, when it ends.
"""
