# A Universal Robots e-Series arm under ur_robot_driver for Jazzy, with a Robotiq 2F-85 from
# ros2_robotiq_gripper in the same URDF and controller manager. docs/ur.md gives the steps.
#
# In the trajectory controller's own parameters, set interpolate_from_desired_state to true.
# Keep the pendant's speed slider at 100 %, or the arm falls behind its targets and is stopped.
/**:
  ros__parameters:
    rig: droid
    arm:
      joints:
        - shoulder_pan_joint
        - shoulder_lift_joint
        - elbow_joint
        - wrist_1_joint
        - wrist_2_joint
        - wrist_3_joint
      joint_topics: [joint_states]
      force_topic: force_torque_sensor_broadcaster/wrench  # leave it out for a CB3
      base_frame: base_link  # the pendant's `base` is turned by 180° against it
      tool_frame: tool0  # not `flange`, whose x axis points along the tool
      table_height: 0.0  # measure it: the fingers are sent down to this height
      finger_length: 0.174
      home: [0.45, 0.0, 0.45, 3.141593, 0.0, 0.0]
      pose:
        source: description
        # The fingers open along tool0's x axis, and DROID's along its flange's y axis. The sign
        # depends on the wrist camera's side, and `praxis doctor --live` tells it.
        offset: [0.0, 0.0, 0.0, 0.0, 0.0, 1.570796]
      command:
        type: joint_trajectory
        # Newer drivers than Jazzy's may have only joint_trajectory_controller.
        topic: scaled_joint_trajectory_controller/joint_trajectory
      gripper:
        joint: robotiq_85_left_knuckle_joint
        open: 0.0
        closed: 0.7929
        type: parallel_action
        topic: robotiq_gripper_controller/gripper_cmd
        max_wait: 0.0  # a new goal replaces the running one
    guard:
      max_force: 40.0
