# The cell of `praxis sim --arm xarm7`: an xArm7 with a Franka Hand, whose tool frame is DROID's flange.
# Do not copy this file for a real arm: start from examples/xarm.yaml.
/**:
  ros__parameters:
    rig: droid
    simulated_robot: true
    arm:
      joints: [joint1, joint2, joint3, joint4, joint5, joint6, joint7]
      base_frame: link_base
      tool_frame: link_eef
      table_height: 0.0
      home: [0.49, 0.0, 0.35, 3.141593, 0.0, -0.785398]
      home_opens_gripper: true
      pose:
        source: description
      command:
        type: joint_trajectory
        topic: xarm7_traj_controller/joint_trajectory
