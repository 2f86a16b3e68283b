# For a Jetson Thor, or any machine whose driver supports CUDA 13. It has never been built.
# CUDA's libraries come with the `cuda` extra, and the driver from NVIDIA's container runtime.
FROM ros:jazzy-ros-base-noble

ARG EXTRAS=cuda,server,motion
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /ws
COPY . src/praxis_ros
# hadolint ignore=SC1091
RUN source /opt/ros/jazzy/setup.bash \
    && ln -s praxis_ros/interfaces src/praxis_ros_interfaces \
    && apt-get update \
    && rosdep update --rosdistro jazzy \
    && DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 \
        src/praxis_ros/deploy/install.sh --venv /opt/praxis-venv "$EXTRAS" \
    && rm -rf build log /var/lib/apt/lists/*

# Mount the bundle and the config at /data. As the home, it also keeps the checks and tunings.
WORKDIR /data
ENV HOME=/data \
    PATH=/opt/praxis-venv/bin:$PATH \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# `ros2 launch` ends its nodes on this signal, and not on SIGTERM.
STOPSIGNAL SIGINT
ENTRYPOINT ["/bin/bash", "-c", "source /ws/install/setup.bash && exec \"$@\"", "entrypoint"]
CMD ["bash"]
