<!-- A 50 kg quadruped with leg segments of 0.33 m and stiff servos, whose light legs have no armature. To train it:
     hotlap train go1-walk env.model=examples/heavy_quadruped.xml -->
<mujoco model="heavy quadruped">
  <compiler angle="radian"/>
  <option timestep="0.002" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0"/>
    <position kp="500" kv="40" forcerange="-150 150"/>
    <geom type="capsule" contype="1" conaffinity="0" rgba="0.72 0.74 0.78 1"/>
    <default class="hip">
      <joint axis="1 0 0" range="-0.7 0.7"/> <geom size="0.06" fromto="-0.04 0 0 0.04 0 0" mass="2"/>
    </default>
    <default class="thigh">
      <joint range="-1 2.5"/> <geom size="0.035" fromto="0 0 0 0 0 -0.33" mass="2.5"/>
    </default>
    <default class="calf">
      <joint range="-2.6 -0.4"/> <geom size="0.02" fromto="0 0 0 0 0 -0.3" mass="0.8"/>
    </default>
    <default class="foot">
      <geom type="sphere" size="0.035" pos="0 0 -0.33" mass="0.2" rgba="0.1 0.1 0.1 1"/>
    </default>
  </default>
  <worldbody>
    <body name="trunk" pos="0 0 0.7">
      <freejoint/>
      <geom type="box" size="0.38 0.13 0.09" mass="28" rgba="0.2 0.45 0.8 1"/>
      <body name="front_left_hip" pos="0.36 0.12 0">
        <joint name="front_left_hip" class="hip"/> <geom class="hip"/>
        <body name="front_left_thigh" pos="0 0.09 0">
          <joint name="front_left_thigh" class="thigh"/> <geom class="thigh"/>
          <body name="front_left_calf" pos="0 0 -0.33">
            <joint name="front_left_knee" class="calf"/> <geom class="calf"/> <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.36 -0.12 0">
        <joint name="front_right_hip" class="hip"/> <geom class="hip"/>
        <body name="front_right_thigh" pos="0 -0.09 0">
          <joint name="front_right_thigh" class="thigh"/> <geom class="thigh"/>
          <body name="front_right_calf" pos="0 0 -0.33">
            <joint name="front_right_knee" class="calf"/> <geom class="calf"/> <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.36 0.12 0">
        <joint name="rear_left_hip" class="hip"/> <geom class="hip"/>
        <body name="rear_left_thigh" pos="0 0.09 0">
          <joint name="rear_left_thigh" class="thigh"/> <geom class="thigh"/>
          <body name="rear_left_calf" pos="0 0 -0.33">
            <joint name="rear_left_knee" class="calf"/> <geom class="calf"/> <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.36 -0.12 0">
        <joint name="rear_right_hip" class="hip"/> <geom class="hip"/>
        <body name="rear_right_thigh" pos="0 -0.09 0">
          <joint name="rear_right_thigh" class="thigh"/> <geom class="thigh"/>
          <body name="rear_right_calf" pos="0 0 -0.33">
            <joint name="rear_right_knee" class="calf"/> <geom class="calf"/> <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_hip"/> <position joint="front_left_thigh"/> <position joint="front_left_knee"/>
    <position joint="front_right_hip"/> <position joint="front_right_thigh"/> <position joint="front_right_knee"/>
    <position joint="rear_left_hip"/> <position joint="rear_left_thigh"/> <position joint="rear_left_knee"/>
    <position joint="rear_right_hip"/> <position joint="rear_right_thigh"/> <position joint="rear_right_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.54 1 0 0 0  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4"/>
  </keyframe>
</mujoco>
