"""The capture directory keeps within its size and its time, however many write to it."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gateway.capture import files as module
from gateway.capture.files import Files, SteadyClock
from gateway.config.sections import CaptureConfig
from tests.support.records import captured

NOW, DAY = 1.8e9, 86400


def writer(folder, **keys):
    return Files(CaptureConfig(directory=folder, **keys))


def line(number):
    return b"%-99d\n" % number


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_oldest_files_make_way_at_the_size_cap(tmp_path):
    files = writer(tmp_path, max_size=8000)
    for start in range(0, 300, 30):
        files.write([line(start + at) for at in range(30)], NOW + start)
        assert files.size == size(tmp_path) <= 8000
    assert captured(tmp_path) == list(range(220, 300))


def test_no_record_outlives_the_retention_time_though_nothing_is_written(tmp_path):
    files = writer(tmp_path, retention_days=2)
    for hour in range(48):
        files.write([line(hour)], NOW + hour * 3600)
    writer(tmp_path, retention_days=2).write([], NOW + 3 * DAY)
    assert captured(tmp_path) == list(range(27, 48))  # a file holds three hours


@pytest.mark.parametrize("jump", [400 * DAY, -400 * DAY])
def test_a_clock_that_is_briefly_wrong_deletes_nothing(tmp_path, monkeypatch, jump):
    at = SimpleNamespace(elapsed=0, error=0)
    fake = SimpleNamespace(monotonic=lambda: at.elapsed, time=lambda: NOW + at.elapsed + at.error)
    monkeypatch.setattr(module, "time", fake)
    files, clock = writer(tmp_path, retention_days=2), SteadyClock()
    for minute, at.error in enumerate([0, *[jump] * 50, 0, 0]):
        at.elapsed = minute * 60
        files.write([line(minute)], clock.now())
    assert captured(tmp_path) == list(range(53))

    at.error = 3 * DAY  # as when a machine wakes from sleep
    for at.elapsed in (4000, 7600):
        files.write([], clock.now())
    assert captured(tmp_path) == []


def test_a_start_with_a_wrong_clock_deletes_nothing_for_an_hour(tmp_path, monkeypatch):
    def run(start, minutes, number):
        at = SimpleNamespace(elapsed=0)
        fake = SimpleNamespace(monotonic=lambda: at.elapsed, time=lambda: start + at.elapsed)
        monkeypatch.setattr(module, "time", fake)
        files, clock = writer(tmp_path, retention_days=2), SteadyClock()
        for at.elapsed, lines in ((0, [line(number)]), (minutes * 60, [])):
            files.write(lines, clock.now(), clock.settled)
            os.utime(files._current, (start, start))
        return captured(tmp_path)

    run(NOW, 1, 0)
    run(NOW + 400 * DAY, 20, 1)
    assert run(NOW + 400 * DAY + 1800, 20, 2) == [0, 1, 2]  # nor does its successor
    assert run(NOW + 400 * DAY + 3000, 61, 3) == [1, 2, 3]


def test_other_files_in_the_folder_are_never_deleted(tmp_path):
    for name in ("notes.jsonl", "capture-mine.jsonl"):
        (tmp_path / name).write_bytes(line(0) * 100)
    writer(tmp_path, max_size=100).write([line(1), line(2)], NOW)
    assert size(tmp_path) == 20_100


def test_writers_share_the_cap_and_never_mix_their_lines(tmp_path):
    def write(first):
        files = writer(tmp_path, max_size=16_000)
        for number in range(first, 400, 4):
            files.write([line(number)], NOW + number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert 15_000 <= size(tmp_path) <= 16_000
    assert len(set(captured(tmp_path))) == size(tmp_path) // 100


def test_writing_goes_on_after_the_folder_is_deleted(tmp_path):
    folder = tmp_path / "traffic"
    files = writer(folder)
    files.write([line(1)], NOW)
    folder.rename(tmp_path / "moved")
    files.write([line(2)], NOW + 1)
    assert captured(folder) == [2]
