#!/usr/bin/env bash
set -euo pipefail

EXTRAS=(cuda server motion free-text sim)
USAGE="usage: src/praxis_ros/deploy/install.sh [--venv DIR] [--no-ros] [EXTRA...]

Installs or updates praxis_ros. Run it in a colcon workspace's root, with ROS sourced.

  EXTRA       Any of: ${EXTRAS[*]}.
  --venv DIR  The Python environment to create or reuse (default: ~/praxis-venv).
  --no-ros    Only that environment, for a machine that runs \`praxis serve\`."

refuse() {
    echo "install.sh: $1" >&2
    exit 2
}

clone=$(realpath "$(dirname "$0")/..")
venv=~/praxis-venv with_ros=true extras=
while (($#)); do
    case $1 in
    -h | --help) echo "$USAGE" && exit ;;
    --no-ros) with_ros=false ;;
    --venv)
        [[ -n ${2:-} ]] || refuse "--venv needs a folder"
        venv=$(realpath -m "$2")
        shift
        ;;
    *)
        # pip only warns of an unknown extra.
        for extra in ${1//,/ }; do
            [[ " ${EXTRAS[*]} " == *" $extra "* ]] ||
                refuse "$extra is no option or extra. The extras are: ${EXTRAS[*]}"
            extras+=${extras:+,}$extra
        done
        ;;
    esac
    shift
done

python=$venv/bin/python
[[ -x $python ]] || python=python3
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' ||
    refuse "$python is $("$python" --version), and praxis_ros needs Python 3.12"

packages=("$clone")
if $with_ros; then
    [[ $clone == "$(realpath -m src)"/* || $clone -ef src/praxis_ros ]] ||
        refuse "run this in the root of the workspace whose src/ holds $clone, or give --no-ros"
    "$python" -c 'import rclpy' 2>/dev/null ||
        refuse "$python cannot import rclpy. Run: source /opt/ros/jazzy/setup.bash"
    [[ ! -e src/praxis_ros_interfaces ]] || packages+=(src/praxis_ros_interfaces)
    # ROS from wheels sets no ROS_DISTRO, and needs no system packages.
    [[ -z ${ROS_DISTRO:-} ]] || rosdep install --default-yes --ignore-src --from-paths "${packages[@]}"
fi

# The system's packages hold colcon and what rclpy imports.
"$venv/bin/python" -m pip --version &>/dev/null || python3 -m venv --system-site-packages "$venv"
rm -rf "$clone/build/lib" # setuptools would install the modules of an earlier version again
"$venv/bin/python" -m pip install "$clone${extras:+[$extras]}"
# ExecuTorch declares PyTorch, several GB that it does not need here.
"$venv/bin/python" -m pip install --no-deps "$(grep -om1 'executorch==[0-9.]*' "$clone/pyproject.toml")"

next="source $venv/bin/activate"
if $with_ros; then
    rm -rf build/praxis_ros install/praxis_ros/lib # likewise
    # Plain `colcon` would tie the node to the system's Python, which lacks these packages.
    "$venv/bin/python" -m colcon build --paths "${packages[@]}"
    next+=" && source $PWD/install/setup.bash"
fi
echo "Installed. In each new shell, run: $next"
