target: go1-walk
steps: 16
seed: 0
num_envs: 2
algo:
  name: ppo
  lr: 0.003
  schedule: linear
  target_kl: 0.01
  gamma: 0.97
  gae_lambda: 0.9
  horizon: 8
  epochs: 3
  minibatches: 1
  granularity: transition
  clip: 0.2
  value_clip: null
  value_coef: 0.5
  entropy_coef: 0.0
  max_grad_norm: 1.0
  normalize_reward: true
  normalize_advantage: true
model:
  hidden: [4]
  activation: elu
  memory: none
  shared: false
  actor_groups: [actor]
  critic_groups: [actor, privileged]
  normalize_obs: true
  initial_std: 0.7
env:
  physics: fast
  episode_seconds: 10.0
  stagger: false
  action_scale: 0.4
  gait_hz: 2.5
  step_height: 0.06
  commands:
    forward: [-1.0, 1.0]
    sideways: [-0.5, 0.5]
    yaw: [-1.0, 1.0]
    seconds: null
    standing: 0.05
  randomize:
    enabled: true
    friction: [0.5, 1.2]
    base_mass: [0.8, 1.3]
    kp: [0.85, 1.15]
    kd: [0.5, 1.5]
    push_speed: 0.0
    push_seconds: 5.0
  rewards:
    track_velocity: 2.0
    track_yaw: 1.0
    gait: 3.0
    pose: -0.3
    height: -30.0
    tilt: -5.0
    bounce: -0.5
    wobble: -0.05
    slip: -0.1
    action_rate: -0.01
device: cpu
precision: fp32
compile: 'off'
threads: 1
workers: 0
learners: 1
cluster: null
checkpoint_seconds: 60.0
