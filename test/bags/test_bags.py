import random
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import mcap.writer
import numpy as np
import pytest
from support.bags import START_NS, fingerprint, image, text, write_bag

from praxis_ros.bags import Bag
from praxis_ros.bags.bag import typestore
from praxis_ros.bags.sqlite_pages import Pages
from praxis_ros.bags.storage import RawMessage, merge_by_time
from praxis_ros.errors import PraxisError

STORAGES = {"mcap": "*.mcap", "sqlite3": "*.db3"}


def words(first=0, count=50, length=0):
    """Numbered strings, padded with text that does not compress away."""
    for number in range(first, first + count):
        padding = random.Random(number).randbytes(length // 2).hex()
        yield START_NS + number * 10**6, "/words", text(f"{number} {padding}")


def read(path):
    bag = Bag(path)
    return [message.value.data for message in bag.messages(["/words"])], bag.warnings


def expected(*arguments, **options):
    return [message.data for _, _, message in words(*arguments, **options)]


def write_plain_mcap(path, messages, **options):
    writer = mcap.writer.Writer(str(path), **options)
    writer.start("ros2")
    schema = writer.register_schema("std_msgs/msg/String", "ros2msg", b"string data")
    channel = writer.register_channel("words", "cdr", schema)
    unknown = writer.register_channel("/lab", "cdr", writer.register_schema("lab/msg/X", "", b""))
    for time_ns, _, message in messages:
        data = typestore().serialize_cdr(message, message.__msgtype__)
        writer.add_message(channel, time_ns, bytes(data), time_ns)
        writer.add_message(unknown, time_ns, b"\xff", time_ns)
    writer.finish()
    return path


@pytest.mark.parametrize(
    ("name", "messages", "topics"),
    [
        ("rosbag2/talker_sqlite3", 20, 2),
        ("rosbag2/talker_mcap", 20, 2),
        ("rosbag2/empty_bag", 0, 0),
        ("rosbag2/wbag_mcap", 6074, 8),
        ("rosbag2/file_compression", 775, 2),
        ("rosbag2/service_events_mcap", 10, 4),
        ("rosbags-rs/test_bag_sqlite3", 188, 94),
        ("rosbags-rs/test_bag_mcap", 188, 94),
        ("spot-cameras/raw.bag", 4, 4),
        ("spot-cameras/compressed.bag", 4, 4),
    ],
)
def test_real_bags_give_every_message_in_order(data_dir, name, messages, topics):
    before = fingerprint(data_dir / "bags")
    bag = Bag(data_dir / "bags" / name)
    times = [message.time_ns for message in bag.raw_messages(bag.topics)]
    assert len(times) == sum(topic.count for topic in bag.topics.values()) == messages
    assert sum(topic.count > 0 for topic in bag.topics.values()) == topics
    assert times == sorted(times)
    assert times[:1] + times[-1:] == ([bag.start_ns, bag.end_ns] if messages else [])
    assert bag.warnings == []
    assert fingerprint(data_dir / "bags") == before


def test_ros1_messages_come_as_ros2_ones(data_dir):
    bag = Bag(data_dir / "bags/spot-cameras/raw.bag")
    [message] = bag.messages(["/spot/camera/hand_color/image"])
    assert message.value.encoding == "rgb8"
    assert len(message.value.data) == message.value.height * message.value.step
    header = message.value.header
    assert (header.stamp.sec, header.frame_id) == (1648052479, "gripper_color_camera_z_forward")


@pytest.mark.parametrize("compression", ["none", "file", "message"])
@pytest.mark.parametrize("storage", STORAGES)
def test_folder_metadata_and_file_are_the_same_bag(tmp_path, storage, compression):
    folder = write_bag(tmp_path / "a", words(), storage, compression)
    folder = folder.rename(tmp_path / "bag #1? 100%")
    [file] = folder.glob(STORAGES[storage] + "*")
    before = fingerprint(tmp_path)
    for path in (folder, folder / "metadata.yaml", file):
        assert read(path) == (expected(), [])
    assert fingerprint(tmp_path) == before
    (folder / "metadata.yaml").unlink()
    found, [warning] = read(folder)
    assert found == expected()
    assert "metadata.yaml is missing" in warning


@pytest.mark.parametrize("storage", STORAGES)
def test_split_files_are_read_in_order_of_time(tmp_path, storage):
    folder = tmp_path / "split"
    folder.mkdir()
    for part in range(12):
        [file] = write_bag(tmp_path / str(part), words(part * 5, 5), storage).glob(
            STORAGES[storage]
        )
        file.rename(folder / f"split_{part}{file.suffix}")
    (folder / f"split_12{file.suffix}").touch()
    (folder / "metadata.yaml").write_text(
        "rosbag2_bagfile_information:\n"
        f"  relative_file_paths: [split_0{file.suffix}, split_13{file.suffix}]\n"
    )
    found, warnings = read(folder)
    assert found == expected(count=60)
    assert "not there: split_13" in warnings[0]
    assert "was skipped: it is empty" in warnings[1]


def test_a_part_that_is_there_packed_and_unpacked_is_read_once(tmp_path):
    folder = write_bag(tmp_path / "bag", words(), "sqlite3", "file")
    (folder / "bag.db3").write_bytes(b"an interrupted `ros2 bag play` left this")
    assert read(folder) == (expected(), [])


@pytest.mark.parametrize("chunked", [True, False])
def test_messages_written_out_of_order_are_sorted(tmp_path, chunked):
    messages = list(words(count=300, length=200))
    random.Random(0).shuffle(messages)
    path = write_plain_mcap(tmp_path / "a.mcap", messages, chunk_size=2000, use_chunking=chunked)
    assert read(path) == (expected(count=300, length=200), [])


@pytest.mark.parametrize("zeros", [0, 5000])
@pytest.mark.parametrize("compression", ["NONE", "ZSTD", "LZ4", "unchunked"])
def test_an_mcap_cut_anywhere_gives_its_whole_messages(tmp_path, compression, zeros):
    options = {"use_chunking": False}
    if compression != "unchunked":
        options = {"compression": mcap.writer.CompressionType[compression], "chunk_size": 4000}
    whole = write_plain_mcap(tmp_path / "a.mcap", words(count=100, length=400), **options)
    data, everything = whole.read_bytes(), expected(count=100, length=400)
    for size in random.Random(1).sample(range(8, len(data) - 40), 25):
        whole.write_bytes(data[:size] + bytes(zeros))
        found, warnings = read(whole)
        sure = found[:-1] if zeros and compression == "unchunked" else found  # it has no checksum
        assert sure == everything[: len(sure)]
        assert len(found) >= 100 * size / len(data) - 12
        assert "cut short" in warnings[0]


@pytest.mark.parametrize("chunked", [True, False])
def test_messages_of_any_size_are_read_from_a_plain_mcap(tmp_path, chunked):
    dice = random.Random(3)
    lengths = [dice.choice([0, 5000, 60_000, 66_000, 300_000]) for _ in range(80)]
    messages = [next(words(number, 1, length)) for number, length in enumerate(lengths)]
    options = {"compression": mcap.writer.CompressionType.NONE, "enable_crcs": False}
    path = write_plain_mcap(tmp_path / "a.mcap", messages, use_chunking=chunked, **options)
    everything = [message.data for *_, message in messages]
    assert read(path) == (everything, [])
    path.write_bytes(path.read_bytes()[: sum(lengths[:50]) + 10_000])
    found = read(path)[0]
    assert len(found) >= 50
    assert found == everything[: len(found)]


def test_one_damaged_chunk_does_not_hide_the_rest(tmp_path):
    path = write_plain_mcap(tmp_path / "a.mcap", words(count=100, length=400), chunk_size=4000)
    data = bytearray(path.read_bytes())
    data[1000] ^= 0xFF
    path.write_bytes(data)
    found, [warning] = read(path)
    assert len(found) > 85
    assert found == expected(count=100, length=400)[-len(found) :]
    assert "damaged chunk" in warning


@pytest.mark.parametrize("length", [100, 3000, 80000])
def test_a_sqlite_file_cut_anywhere_gives_its_whole_messages(tmp_path, length):
    count = 700 if length < 80000 else 30
    [file] = write_bag(tmp_path / "a", words(count=count, length=length), "sqlite3").glob("*.db3")
    data, everything = file.read_bytes(), expected(count=count, length=length)
    for share in (0.4, 0.65, 0.9):
        file.write_bytes(data[: int(len(data) * share)])
        found, warnings = read(file)
        assert found == everything[: len(found)]
        assert len(found) >= count * (share - 0.25)
        assert "cut short" in warnings[0]


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
def test_rows_read_from_the_pages_are_those_that_sqlite_gives(tmp_path, page_size):
    dice, path = random.Random(page_size), tmp_path / "a.db3"
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA page_size={page_size}")
        database.execute("CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id, timestamp, data)")
        for _ in range(3):  # freed pages are used again, which scatters the chains
            database.execute("DELETE FROM messages WHERE id % 3 = 0")
            for number in range(200):
                size = dice.randrange(dice.choices([200, 3 * page_size, 600_000], [20, 9, 1])[0])
                row = (START_NS + number, dice.randbytes(size))
                database.execute("INSERT INTO messages VALUES (NULL, 1, ?, ?)", row)
        database.commit()
        rows = dict(database.execute("SELECT id, data FROM messages"))
    with path.open("rb") as file:
        pages = Pages(file)
        cells = {row: cell for _, row, _, cell in pages.index().tolist() if row in rows}
        assert {row: bytes(pages.data(cell)) for row, cell in cells.items()} == rows


def test_a_healthy_sqlite_file_is_read_by_sqlite_alone(tmp_path, monkeypatch):
    monkeypatch.delattr(Pages, "index")
    monkeypatch.delattr(Pages, "data")
    folder = write_bag(tmp_path / "a", words(count=3, length=80000), "sqlite3")
    assert read(folder) == (expected(count=3, length=80000), [])


def test_a_large_message_beyond_the_size_in_the_header_is_recovered(tmp_path):
    [file] = write_bag(tmp_path / "a", words(count=1, length=80000), "sqlite3").glob("*.db3")
    data = bytearray(file.read_bytes())
    data[28:32] = (int.from_bytes(data[28:32]) - 5).to_bytes(4)  # the number of pages
    file.write_bytes(data)
    assert read(file)[0] == expected(count=1, length=80000)


def test_large_messages_are_read_from_a_table_with_another_column(tmp_path):
    [file] = write_bag(tmp_path / "a", words(count=3, length=80000), "sqlite3").glob("*.db3")
    with closing(sqlite3.connect(file)) as database:
        database.executescript("ALTER TABLE messages ADD note; UPDATE messages SET note = x'0102'")
    assert read(file) == (expected(count=3, length=80000), [])


def test_merging_is_a_stable_sort():
    dice = random.Random(4)
    for _ in range(300):
        starts = sorted(dice.randrange(20) for _ in range(dice.randrange(6)))
        parts = [
            sorted(RawMessage(start + dice.randrange(8), str(rank), b"") for _ in range(start % 7))
            for rank, start in enumerate(starts)
        ]
        merged = merge_by_time(zip(starts, map(iter, parts), strict=True))
        assert list(merged) == sorted(message for part in parts for message in part)


def test_messages_left_in_a_write_ahead_log_are_read_and_the_log_is_untouched(tmp_path):
    [file] = write_bag(tmp_path / "live", words(count=10), "sqlite3").glob("*.db3")
    database = sqlite3.connect(file)
    database.execute("PRAGMA journal_mode=WAL")
    for time_ns, _, message in words(10, 40):
        row = (time_ns, bytes(typestore().serialize_cdr(message, message.__msgtype__)))
        database.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (1, ?, ?)", row)
    database.commit()
    crashed = shutil.copytree(file.parent, tmp_path / "crashed")
    database.close()
    before = fingerprint(crashed)
    found, [warning] = read(crashed)
    assert found == expected()
    assert "was not closed" in warning
    assert fingerprint(crashed) == before


def test_a_sqlite_table_whose_ids_are_lost_is_read_from_its_pages(tmp_path):
    [file] = write_bag(tmp_path / "a", words(), "sqlite3").glob("*.db3")
    start = (data := file.read_bytes()).index(b"CREATE TABLE messages")
    file.write_bytes(data[:start] + data[start:].replace(b"PRIMARY KEY", b" " * 11, 1))
    found, [warning] = read(file)
    assert found == expected() and "damaged" in warning


@pytest.mark.parametrize(
    ("storage", "compression"), [("mcap", "none"), ("mcap", "storage"), ("sqlite3", "none")]
)
def test_memory_does_not_grow_with_the_bag(tmp_path, storage, compression):
    frame = np.zeros((240, 320, 3), np.uint8)
    frames = ((START_NS + tick, "/camera", image(frame, START_NS)) for tick in range(200))
    path = write_bag(tmp_path / "bag", frames, storage, compression)  # 46 MB
    tracemalloc.start()
    count = sum(1 for _ in Bag(path).messages(["/camera"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < (6e6 if compression == "none" else 12e6)  # some chunks are unpacked in advance


def test_paths_that_are_no_bag_say_what_to_give(tmp_path):
    with pytest.raises(PraxisError, match="there is no bag at"):
        Bag(tmp_path / "absent")
    write_bag(tmp_path / "monday", words())
    with pytest.raises(PraxisError, match=r"holds these bags; give one: .*monday"):
        Bag(tmp_path)
    for name in ("one.mcap", "two.mcap"):
        (tmp_path / name).write_text("hello")
    with pytest.raises(PraxisError, match=r"several bags \(one.mcap, two.mcap\)"):
        Bag(tmp_path)
    with pytest.raises(PraxisError, match="not an MCAP, SQLite or ROS 1 bag"):
        Bag(tmp_path / "one.mcap")
