"""A Jetson's power findings, from a made-up copy of its files."""

from praxis_ros.doctor.jetson import check_jetson

MODES = """# < POWER_MODEL ID=9 NAME=MAXN_X >
< POWER_MODEL ID=0 NAME=MAXN >
< POWER_MODEL ID=1 NAME=120W >"""


def board(root, mode, least_hz, events, throttled):
    files = {
        "var/lib/nvpmodel/status": f"pmode:{mode:04}",
        "etc/nvpmodel.conf": MODES,
        "sys/class/devfreq/gpu-gpc-0/min_freq": least_hz,
        "sys/class/devfreq/gpu-gpc-0/max_freq": 1575000000,
        "sys/class/hwmon/hwmon4/oc1_event_cnt": 0,
        "sys/class/hwmon/hwmon4/oc3_event_cnt": events,
        "sys/class/thermal/cooling_device0/type": "pwm-fan",
        "sys/class/thermal/cooling_device0/cur_state": 3,
        "sys/class/thermal/cooling_device1/type": "devfreq-gpu-gpc-0",
        "sys/class/thermal/cooling_device1/cur_state": throttled,
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return list(check_jetson(root))


def test_a_board_at_full_power_is_fine(tmp_path):
    findings = board(tmp_path, 0, 1575000000, 0, 0)
    assert [finding.level for finding in findings] == ["ok"] * 4
    assert "0 (MAXN)" in findings[0].text


def test_each_thing_that_slows_a_board_is_a_warning(tmp_path):
    mode, clock, current, heat = findings = board(tmp_path, 1, 315000000, 12, 2)
    assert [finding.level for finding in findings] == ["warning"] * 4
    assert "120W" in mode.text and mode.fix.endswith("nvpmodel -m 0")
    assert "315 of 1575 MHz" in clock.text and current.text.endswith("12")
    assert "devfreq-gpu-gpc-0" in heat.text and "fan" not in heat.text


def test_a_machine_that_is_no_jetson_has_no_findings(tmp_path):
    assert list(check_jetson(tmp_path)) == []
