# A UFACTORY xArm 7 with its own gripper, under xarm_ros2:
#   ros2 launch xarm_moveit_config xarm7_moveit_realmove.launch.py robot_ip:=ADDRESS \
#     add_gripper:=true report_type:=dev
# Without report_type:=dev the driver reports its joints too seldom. In xarm7_controllers.yaml, set
# the trajectory controller's interpolate_from_desired_state to true.
/**:
  ros__parameters:
    rig: droid
    arm:
      joints: [joint1, joint2, joint3, joint4, joint5, joint6, joint7]
      # The driver falls silent about the gripper between its goals, so the merged joint_states,
      # which repeats it at 10 Hz, is needed too. A dead driver then shows only once the arm is
      # told to move, and the doctor warns of that.
      joint_topics: [xarm/joint_states, joint_states]
      # With UFACTORY's sensor, add force_topic: xarm/uf_ftsensor_ext_states
      base_frame: link_base
      tool_frame: link_eef  # aligned with DROID's flange, if the wrist camera is on its -x side
      table_height: 0.0  # measure it: the fingers are sent down to this height
      finger_length: 0.172
      home: [0.45, 0.0, 0.4, 3.141593, 0.0, 0.0]
      pose:
        source: description
      command:
        type: joint_trajectory
        topic: xarm7_traj_controller/joint_trajectory
      gripper:
        joint: drive_joint
        open: 0.0
        closed: 0.85
        type: action
        topic: xarm_gripper/gripper_action
        binary: true  # each goal takes several exchanges with the gripper
        min_interval: 0.5
        max_wait: 0.0  # a goal does not wait for the running one
    guard:
      following_time: 0.8  # the gripper is polled at 10 Hz, and repeated at 10 Hz
