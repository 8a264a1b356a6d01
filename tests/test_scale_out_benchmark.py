import pytest

from benchmarks.scale_out import Schedule


def test_the_schedule_of_an_event_log():
    tasks = [(0, 1, 5), (1, 11, 15), (1, 11, 12), (1, 12, 14), (1, 14, 17), (2, 19, 20)]
    events = [{"Event": "SparkListenerJobStart"}] + [
        {
            "Event": "SparkListenerTaskEnd",
            "Stage ID": stage_id,
            "Task Info": {"Launch Time": 1000 * launch_time, "Finish Time": 1000 * finish_time},
        }
        for stage_id, launch_time, finish_time in tasks
    ]
    schedule = Schedule.from_events(events, start_time=10, end_time=20.5)
    assert (schedule.total_task_time, schedule.driver_time) == (11, 3.5)
    assert schedule.critical_path_time == schedule.project_time(4) == 3.5 + 4 + 1
    assert [schedule.project_time(n) for n in (1, 2)] == pytest.approx([14.5, 3.5 + 6 + 1])
