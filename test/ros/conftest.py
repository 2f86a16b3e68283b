import pytest


@pytest.fixture
def graph(tmp_path, monkeypatch):
    from support.ros_graph import Graph

    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_STATIC_PEERS", "")
    graph = Graph(tmp_path)
    yield graph
    graph.close()
