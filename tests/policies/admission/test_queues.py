from collections import Counter

from policies.admission.queues import PASSES, FairQueue


def filled(*lines):
    """Each line is a priority, a key and a number of requests."""
    queue = FairQueue()
    for priority, key, count in lines:
        for number in range(count):
            queue.add((key, number), priority, key)
    return queue


def take(queue, turns, tokens=lambda key: 100):
    taken = []
    for _ in range(turns):
        item, _ = next(queue.in_order())
        queue.serve(item, tokens(item[0]))
        queue.discard(item)
        taken.append(item)
    return taken


def test_the_lowest_number_goes_first_and_a_key_keeps_its_order():
    queue = filled((10, "batch", 2), (-1, "chat", 2))
    assert take(queue, 4) == [("chat", 0), ("chat", 1), ("batch", 0), ("batch", 1)]
    assert (len(queue), list(queue.in_order())) == (0, [])


def test_keys_of_one_priority_get_equal_tokens_however_much_they_ask():
    queue, sizes = filled((0, "long", 500), (0, "short", 100)), {"long": 400, "short": 100}
    assert Counter(key for key, _ in take(queue, 100, sizes.get)) == {"long": 20, "short": 80}


def test_a_newcomer_neither_waits_out_a_backlog_nor_takes_over():
    queue = filled((0, "old", 100))
    take(queue, 50)
    for number in range(50):
        queue.add(("new", number), 0, "new")
    assert [key for key, _ in take(queue, 4)] == ["old", "new", "old", "new"]


def test_a_long_answer_is_paid_for_afterwards():
    queue = filled((0, "a", 9), (0, "b", 9))
    queue.charge(0, "a", 300)
    assert [key for key, _ in take(queue, 4)] == ["b", "b", "b", "a"]


def test_lower_priorities_get_one_turn_in_twenty_and_share_it():
    queue = filled((5, "low", 1), (9, "lowest", 3), (0, "high", 200))
    keys = [key for key, _ in take(queue, 3 * (PASSES + 1))]
    assert keys[PASSES :: PASSES + 1] == ["low", "lowest", "lowest"]
    assert keys.count("high") == 3 * PASSES


def test_the_longest_line_of_the_lowest_priority_is_shed_first():
    queue, shed = filled((0, "chat", 9), (5, "flood", 3), (5, "modest", 1)), []
    for _ in range(5):
        queue.discard(last := queue.last())
        shed.append(last)
    assert shed == [("flood", 2), ("flood", 1), ("modest", 0), ("flood", 0), ("chat", 8)]
