# The cell of `praxis sim --arm ur5`: a UR5e with a Franka Hand, whose tool frame is DROID's flange.
# Do not copy this file for a real arm: start from examples/ur.yaml.
/**:
  ros__parameters:
    rig: droid
    simulated_robot: true
    arm:
      joints:
        [shoulder_pan_joint, shoulder_lift_joint, elbow_joint, wrist_1_joint, wrist_2_joint, wrist_3_joint]
      base_frame: base_link
      tool_frame: tool0
      table_height: 0.0
      home: [0.49, 0.0, 0.35, 3.141593, 0.0, -0.785398]
      home_opens_gripper: true
      pose:
        source: description
      command:
        type: joint_trajectory
        topic: scaled_joint_trajectory_controller/joint_trajectory
