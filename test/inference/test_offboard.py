"""Runway's protocol, spoken by Positronic's own client."""
# ruff: noqa: SIM117

import importlib
import struct
import sys
from collections import deque
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import quote

import msgpack
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.manifests import TASKS, policy_settings
from support.replay import ChecksumPolicy, small_bundle
from support.served import PATIENCE, TOKEN, ServedPolicy, Server, until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from praxis_ros import Policy
from praxis_ros.errors import PraxisError
from praxis_ros.rigs import get_rig
from praxis_ros.rigs.kinematics import builtin
from praxis_ros.server import wire
from praxis_ros.server.embodiments import PoseArms
from praxis_ros.server.query import parse_query
from praxis_ros.server.schedules import YAM_BASES, PeriodicSchedule, _clamp_reach

# Positronic imports its storage, datasets and simulator beside the client, which uses none of them.
UNUSED = ("pos3", "av", "mujoco", "pyarrow", "pyarrow.parquet", "pyarrow.compute")
DROID = get_rig("droid")
JOINTS = np.array([0.1, -0.4, 0.2, -2.0, 0.1, 1.7, 0.5])
FLANGE = builtin("fr3").chain("fr3_link0", "fr3_link8").transform(JOINTS)
IMAGE = np.zeros((32, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def positronic():
    absent = [name for name in UNUSED if not importlib.util.find_spec(name.partition(".")[0])]
    sys.modules.update({name: mock.MagicMock(__path__=[]) for name in absent})
    try:
        from positronic.offboard.client import InferenceClient
        from positronic.policy.executor import Executor
        from positronic.policy.remote import RemotePolicy
        from positronic_model_server.serialization import encode_jpeg, serialise
        from positronic_wire import registry
        from positronic_wire.wire import HostPortAddress
    finally:
        for name in absent:
            del sys.modules[name]

    def address(server, query):
        return HostPortAddress(server.host, server.port, "/api/v1/session", query)

    def client(server, query=""):
        socket, headers = registry.client_wire("websocket"), {"Authorization": f"Bearer {TOKEN}"}
        return InferenceClient(
            socket, address(server, query), headers=headers, open_timeout=PATIENCE
        )

    return SimpleNamespace(
        client=client,
        session=lambda *arguments: closing(client(*arguments).new_session()),
        policy=lambda *arguments: RemotePolicy("websocket", address(*arguments)),
        Executor=Executor,
        jpeg=encode_jpeg,
        serialise=serialise,
    )


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return small_bundle(tmp_path_factory.mktemp("served") / "bundle")


@pytest.fixture(scope="module")
def server(bundle):
    cap, threads = ["prlimit", f"--data={768 << 20}"], {"OPENBLAS_NUM_THREADS": "1"}
    threads["OPENCV_FOR_THREADS_NUM"] = "1"
    alone = ("--max-clients", 1)
    with Server(bundle.path, *alone, token=TOKEN, prefix=cap, environment=threads) as server:
        yield server


def handshake(client):
    while (message := msgpack.unpackb(client.recv(PATIENCE)))["status"] == "loading":
        pass
    return message["meta"]


def wire_pose(transform):
    quaternion = Rotation.from_matrix(transform[:3, :3]).as_quat(scalar_first=True)
    return np.concatenate([transform[:3, 3], quaternion])


def transform_of(row):
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = Rotation.from_euler("xyz", row[3:6]).as_matrix(), row[:3]
    return transform


def state_of(transform, grip):
    return [*transform[:3, 3], *Rotation.from_matrix(transform[:3, :3]).as_euler("xyz"), grip]


def droid(**changes):
    pose = {"robot_state.ee_pose": wire_pose(FLANGE), "grip": 0.25, "descriptor": "flange"}
    return {"image.exterior": IMAGE, "image.wrist": IMAGE, **pose, **changes}


def test_stacks_prompts_and_seeds_give_the_policy_s_own_actions(positronic, tiny_bundle):
    policy, rng = Policy.load(tiny_bundle), np.random.default_rng(0)
    frames = rng.integers(0, 256, (46, 2, 72, 128, 3), np.uint8)

    def request(first, last, **more):
        views = {"image.exterior": frames[first:last, 0], "image.wrist": frames[first:last, 1]}
        poses = np.tile(wire_pose(FLANGE), (last - first, 1))
        return droid(**views, **{"robot_state.ee_pose": poses}, **more)

    def expect(rows, first, last, seed, count):
        for tick in frames[first:last]:
            policy.observe(list(tick), state_of(FLANGE, 0.25))
        wanted = policy.predict(seed)
        assert len(rows) == len(wanted) == count
        for row, target in zip(rows, wanted, strict=True):
            found = row["robot_command"].pose.as_matrix
            np.testing.assert_allclose(found, transform_of(target), atol=1e-5)
            assert row["target_grip"] == pytest.approx(target[6], abs=1e-5)

    with Server(tiny_bundle, real=True) as server:
        with positronic.session(server, "sample_seed=7&num_steps=2&t_shift=12.5") as session:
            assert session.metadata["embodiment"] == "franka_ee"
            assert session.metadata["stand_in"] is True
            expect(session.infer(request(0, 1)), 0, 1, 7, 21)
            expect(session.infer(request(0, 22)), 1, 22, 8, 24)
            policy.set_task(policy.tasks[1])
            expect(session.infer(request(21, 46, task=policy.tasks[1])), 22, 46, 9, 24)
            policy.reset()
            expect(session.infer(request(0, 24)), 23, 24, 10, 21)  # too short a stack


@pytest.mark.parametrize("rig", ["droid", "yam", "so101"])
def test_positronic_builds_the_declared_stack_and_plays_an_episode(positronic, tmp_path, rig):
    image = np.full((480, 640, 3), 90, np.uint8)
    observation = {
        "droid": droid(**{"image.exterior": image, "image.wrist": image}),
        "yam": {f"image.{view}": image for view in ("exterior", "wrist_left", "wrist_right")}
        | {f"robot_state.{side}.ee_pose": wire_pose(FLANGE) for side in ("left", "right")}
        | {"grip.left": 0.0, "grip.right": 1.0},
        "so101": {"image.exterior": image, "image.wrist": image, "state": np.arange(6.0)},
    }[rig]
    now, commands, lengths = 0, [], []
    runtime = positronic.Executor(lambda: now, simulated=True, charge_inference_time=False)
    with Server(small_bundle(tmp_path / "bundle", rig).path) as server, closing(runtime):
        with closing(runtime.start(positronic.policy(server, "sample_seed=1"))) as run:
            for tick in range(50):
                now = round(tick * 1e9 / 15) + 1000 * tick
                runtime.start_tick()
                steps = [run.send(observation)]
                if answers := runtime.wait(PATIENCE).completed:
                    lengths += [len(answer.result()) for answer in answers]
                    steps.append(run.send(observation))
                commands += [step.commands for step in steps if step.commands]
        meta = runtime.metadata_snapshot()["server"]
    assert lengths == [21, 24, 24] and len(commands) >= 48
    assert {frozenset(each) for each in commands} == {frozenset(meta["wire_commands"])}


@pytest.mark.parametrize(
    ("descriptor", "reach", "degrees", "height"),
    [
        ("", 0.1034, -45, 0),
        ("remote.robolab.droid", 0.1034, -45, 0),
        ("praxis.sim", 0, -45, 0),
        ("remote.molmo_spaces.droid", 0.155, 0, 0.58),
        ("flange", 0, 0, 0),
    ],
)
def test_pose_frames(descriptor, reach, degrees, height):
    given = FLANGE.copy()
    given[:3, 3] += reach * FLANGE[:3, 2] + (0, 0, height)
    given[:3, :3] = FLANGE[:3, :3] @ Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    fields = {"robot_state.ee_pose": wire_pose(given).tolist(), "robot_state.q": JOINTS.tolist()}
    arms = PoseArms(DROID, impedance=False)
    state = arms.state(fields | {"grip": 0.5, "descriptor": descriptor})
    np.testing.assert_allclose(state, state_of(FLANGE, 0.5), atol=1e-9)
    flat = arms.command(arms.to_client(state[None])[0])["robot_command"]["pose"]
    np.testing.assert_allclose(flat, [*given[:3, 3], *given[:3, :3].ravel()], atol=1e-6)


def test_the_frame_of_positronic_s_simulator_is_that_of_its_model():
    """Its client reports this site to a server that declares no frame."""
    import mujoco

    package = Path(importlib.util.find_spec("positronic").origin).parent
    model = mujoco.MjModel.from_xml_path(str(package / "assets/mujoco/panda.xml"))
    data, given = mujoco.MjData(model), np.eye(4)
    data.qpos[:7] = JOINTS
    mujoco.mj_kinematics(model, data)
    site = data.site("end_effector")
    given[:3, :3], given[:3, 3] = site.xmat.reshape(3, 3), site.xpos
    fields = {"robot_state.ee_pose": wire_pose(given).tolist(), "descriptor": "mujoco.franka"}
    state = PoseArms(DROID, impedance=False).state(fields | {"grip": 0.5})
    np.testing.assert_allclose(state, state_of(FLANGE, 0.5), atol=1e-6)


def test_so101_in_degrees_as_runway_s_client_reads_it(positronic, tmp_path):
    bundle = small_bundle(tmp_path / "bundle", "so101")
    degrees, policy = np.array([10.0, -100, 95, 70, 0, 20]), ChecksumPolicy(bundle, TASKS[1])
    policy.reset(5)
    policy.observe([IMAGE, IMAGE], [*degrees[:5] / (180 / np.pi), 0.75])
    rows = policy.predict()
    query = "views=2&sample_seed=5&grip_closed=10&grip_open=50&prompt=%C3%96ffne+die+T%C3%BCr"
    with Server(bundle.path) as server:
        with connect(f"{server.url}/api/v1/session?{query}", proxy=None) as client:
            assert handshake(client)["stack_entries"] == 25
            images = dict.fromkeys(("image.exterior", "image.wrist"), positronic.jpeg(IMAGE[None]))
            client.send(positronic.serialise({"state": degrees[None], **images}))
            reply = msgpack.unpackb(client.recv())
    actions = np.frombuffer(reply["actions"][b"data"], "<f4").reshape(21, 6)
    wanted = np.column_stack([np.degrees(rows[:, :5]), 50 - 40 * rows[:, 5]])
    np.testing.assert_allclose(actions, wanted, atol=1e-4)
    assert reply["effective_prompt"] == TASKS[1] and reply["result"][3]["timestamp"] == 0.2


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("num_steps=4", "num_steps=4 is not served: this bundle has num_steps=2"),
        ("cfg_video_scale=1", "cfg_video_scale"),
        ("max_context_chunks=3", "max_context_chunks"),
        ("exec_horizon=8", "exec_horizon"),
        ("smoothing=savgol", "smoothing"),
        ("views=1", "views"),
        ("steps=2", "unknown session setting 'steps'"),
        ("sample_seed=[]", "sample_seed"),
        ("stack_keys=image.wrist,grip", "stack_keys must be image.exterior,image.wrist,"),
        ("rtc_reach_max_m=0.5,2", "rtc_reach_max_m"),
        ("rtc_reach_max_m=0.5,0.5,0.5", "rtc_reach_max_m"),
        ("rtc_reach_max_m=nan", "rtc_reach_max_m"),
        ("prompt=dance", "has no task 'dance'"),
    ],
)
def test_a_setting_that_differs_is_refused_by_name(positronic, server, query, message):
    with pytest.raises(RuntimeError, match=message):
        positronic.session(server, query)


def test_other_spellings_of_settings_are_accepted():
    text = "declare_stop_on_fault=off&return_server_timing=0&prompt=12&smoothing=none&precompute=on"
    query = parse_query(f"{text}&control_mode=none&sample_seed=null", policy_settings())
    assert (query.declare_stop_on_fault, query.return_server_timing) == (False, False)
    assert (query.prompt, query.control_mode) == ("12", "none")
    assert query.sample_seed != parse_query("", policy_settings()).sample_seed


@pytest.mark.parametrize(
    "keys",
    [
        "image.wrist,image.exterior,robot_state.ee_pose,grip",
        quote('["image.exterior", "image.wrist", "robot_state.ee_pose", "grip"]'),
    ],
)
def test_stack_keys_are_taken_in_either_form_and_any_order(positronic, server, keys):
    with positronic.session(server, f"stack_keys={keys}") as session:
        assert len(session.infer(droid())) == 21


@pytest.mark.parametrize(
    ("words", "radii"),
    [
        ("auto ON true 1 null", (0.595, 0.595)),
        ("off False 0 None ", (np.inf, np.inf)),
        ("0.5 0.5,0.5", (0.5, 0.5)),
        ("1.0", (1.0, 1.0)),
        ("0.55,0.6 0.55,+0.6 [0.55,0.6]", (0.55, 0.6)),
    ],
)
def test_each_form_of_the_reach_clamps_each_of_yam_s_arms(words, radii):
    settings, yam = policy_settings("yam"), get_rig("yam")
    for word in words.split(" "):
        query = parse_query(f"schedule=rtc&rtc_reach_max_m={word}", settings)
        rows = np.zeros((1, len(yam.value_names)))
        for arm, base in zip(yam.arms, YAM_BASES, strict=True):  # 3 m out from the shoulder
            rows[0, arm.pose][:3] = np.add(base, (3.02, 0, 0.104 + 0.1347))
        rows = PeriodicSchedule(None, settings, query, PoseArms(yam, False))._join(rows, None)
        reached = [rows[0, arm.pose][0] - 0.32 for arm in yam.arms]
        np.testing.assert_allclose(reached, np.minimum(radii, 3), err_msg=word)


def test_positronic_finds_the_server_and_one_client_too_many_gets_503(positronic, server):
    positronic.client(server).wait_for_server()
    assert (
        server.get("/api/v1/models", Authorization=f"Bearer {TOKEN}")[1]
        == '{"models":["default"]}\n'
    )
    with positronic.session(server, "max_chunks_per_episode=2") as session:
        (first, *_), second = session.infer(droid()), positronic.client(server)
        assert first["robot_command"].mode.kx[0] == 750
        second.connect_deadline = 0
        with pytest.raises(TimeoutError, match="503"):
            second.new_session()
        assert len(session.infer(droid())) == 21
        with pytest.raises(RuntimeError, match="max_chunks_per_episode"):
            session.infer(droid())
    with positronic.session(server, f"sample_seed={ServedPolicy.NOT_FINITE}") as session:
        with pytest.raises(RuntimeError, match="NaN"):
            session.infer(droid())


def test_bad_requests_are_refused_under_a_cap_on_memory(positronic, server):
    pack = positronic.serialise
    small = positronic.jpeg(IMAGE)[b"frames"][0]
    huge = small.replace(struct.pack(">BHH", 8, 32, 64), struct.pack(">BHH", 8, 65000, 65000))
    large = positronic.jpeg(np.zeros((2048, 2048, 3), np.uint8))[b"frames"]

    def wrist(value):
        return [pack(droid(**{"image.wrist": value}))]

    def jpegs(frames):
        return {b"__jpeg__": True, b"frames": frames, b"ndim": 4}

    def array(**fields):
        return {b"__ndarray__": True, **{key.encode(): value for key, value in fields.items()}}

    stacks = dict.fromkeys(("image.exterior", "image.wrist"), jpegs(large * 25))
    for requests, why in (
        (["text"], "text frames"),
        ([b"\x80\x04cos\nsystem\n."], "malformed"),
        ([b"\x91" * 100_000], "malformed"),
        ([msgpack.packb([[{}] * 1000] * 1000)], "over 16384 values"),
        ([b"\xdd\xff\xff\xff\xff"], "malformed"),
        ([b"\x82\xa1a\x01\xa1a\x02"], "a key twice"),
        ([pack([1])], "not a msgpack map"),
        ([pack({})], "robot_state.ee_pose is missing"),
        ([pack(droid(grip=float("nan")))], "NaN"),
        ([pack(droid(grip=[0, [1]]))], "not an array of numbers"),
        ([pack(droid(descriptor="hand"))], "descriptor 'hand'"),
        ([pack(droid(descriptor="", **{"robot_state.q": JOINTS}))], "103 mm from"),
        ([pack(droid(task=["a"]))], "must be text"),
        (wrist(IMAGE.astype(np.float32)), "uint8"),
        (wrist(array(data=bytes(8), dtype="|O8", shape=[1])), "Send plain numbers"),
        (wrist(array(data=b"", dtype="|u1", shape=[1 << 40, 9, 3])), "not a whole array"),
        (wrist(array(data=b"", dtype="|u1", shape=[1 << 40, 0, 9, 3])), "the limit is 1 to 25"),
        (wrist(np.zeros((4097, 4096, 3), np.uint8)), "over 16777216 pixels"),
        (wrist(jpegs([small] * 26)), "the limit is 1 to 25"),
        (wrist(jpegs([huge])), "65000x65000"),
        (wrist(jpegs([small[:-40]])), "JPEG|damaged"),
        (wrist({b"__h264__": True}), "H.264"),
        ([pack(droid()), pack(droid(**stacks))], "decode to over 256 MiB"),
    ):
        until(lambda: server.status == "ready")
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with connect(
            f"{server.url}/api/v1/session", additional_headers=headers, proxy=None
        ) as client:
            handshake(client)
            for request in requests:
                client.send(request)
                reply = msgpack.unpackb(client.recv(PATIENCE))
            with pytest.raises(RuntimeError, match=why):
                raise RuntimeError(reply["error"])
            with pytest.raises(ConnectionClosed, match="1011"):
                client.recv(PATIENCE)
    with positronic.session(server) as session:
        assert len(session.infer(droid())) == 21


def test_a_corrupted_request_raises_only_praxis_errors(positronic, bundle):
    plan = {"actions": [PoseArms(DROID, False).command(np.zeros(7))]}
    small = np.zeros((2, 2, 3), np.uint8)
    whole = droid(sample_index=0, call_id=0, call_timings=[{"call_id": 0, "elapsed_sec": 0.1}])
    data = positronic.serialise(
        whole | {"image.exterior": small, "image.wrist": small, "action_prefix": plan}
    )
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        with periodic(bundle, "schedule=rtc") as (schedule, _):
            try:
                with np.errstate(all="ignore"):
                    schedule.step(schedule.read(wire.unpack(damaged)))
            except PraxisError:
                refused += 1
    assert 500 < refused < 1500


# Version 2


@contextmanager
def periodic(bundle, query):
    settings, policy = bundle.manifest.policy, mock.Mock(wraps=ChecksumPolicy(bundle))
    yield (
        PeriodicSchedule(policy, settings, parse_query(query, settings), PoseArms(DROID, False)),
        policy,
    )


def test_periodic_chunks_keep_the_wait_out_of_the_history(positronic, bundle):
    with periodic(bundle, "schedule=periodic_chunked") as (schedule, policy):

        def send(index, **more):
            fields = droid(sample_index=index, call_id=index, grip=index / 100, **more)
            return schedule.step(schedule.read(wire.unpack(positronic.serialise(fields))))

        assert len(send(0)) == 21
        assert [send(index) for index in (1, 2, 3)] == [None] * 3
        assert send(4, call_timings=[{"call_id": 0, "elapsed_sec": 0.2}]) is None
        assert [send(index) for index in (6, 5, *range(7, 24))] == [None] * 19
        assert len(send(24)) == 24
        observed = [round(100 * call.args[1][6]) for call in policy.observe.call_args_list]
        assert observed == [0, 4, 4, *range(6, 25)]
        assert len(send(25, reset_context=True)) == 21


def test_rtc_follows_the_client_s_plan_for_the_round_trip(positronic, server):
    with positronic.session(server, "schedule=rtc&sample_seed=0&rtc_stride=12") as session:
        assert session.protocol_version == 2
        plan, timings, predicted = deque(), [], []
        for index in range(41):
            prefix = {"action_prefix": {"actions": list(plan)}} if plan else {}
            fields = droid(sample_index=index, call_id=index, call_timings=timings, **prefix)
            rows, timings = session.infer(fields), []
            if rows is not None:
                kept = [
                    np.allclose(
                        old["robot_command"].pose.as_matrix,
                        new["robot_command"].pose.as_matrix,
                        atol=1e-6,
                    )
                    for old, new in zip(plan, rows, strict=False)
                ]
                predicted.append((index, len(rows), sum(kept)))
                plan, timings = deque(rows), [{"call_id": index, "elapsed_sec": 0.19}]
                assert "timestamp" not in rows[0] and session.served_timing["infer_ms"] > 0
            if plan and index >= 3:
                plan.popleft()
    assert predicted == [(0, 21, 0), (15, 21, 3), (27, 24, 3), (39, 24, 3)]


def test_yam_s_targets_are_clamped_to_its_reach():
    poses = np.array([[1.0, 0, 0.104 + 0.1347, 0, 0, 0], [0.3, 0.1, 0.2, 1, 0, 0]])
    near = poses[1].copy()
    _clamp_reach(poses, (0, 0, 0), 0.595)
    np.testing.assert_allclose(poses, [[0.615, 0, 0.104 + 0.1347, 0, 0, 0], near], atol=1e-12)
