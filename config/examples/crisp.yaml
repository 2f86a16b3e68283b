# CRISP's Cartesian impedance controller on an FR3, with the Franka Hand's action server.
# CRISP drops every target while a second node publishes on its topic; /diagnostics warns of that.
/**:
  ros__parameters:
    rig: droid
    arm:
      # Straight from the drivers. franka_bringup's merged joint_states repeats old values.
      joint_topics: [franka/joint_states, franka_gripper/joint_states]
      command:
        type: pose
        topic: target_pose
        # CRISP ignores frame_id. This is for `end_effector_frame: fr3_hand_tcp`; zeros for fr3_link8.
        offset: [0.0, 0.0, 0.1034, 0.0, 0.0, -0.785398]
      gripper:
        type: action
        topic: franka_gripper/gripper_action
        open: 0.04  # half the width
        closed: 0.0
        max_effort: 20.0
        binary: true  # the hand takes about a second for each command
        min_interval: 1.0
