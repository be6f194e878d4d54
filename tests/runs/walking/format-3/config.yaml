target: go1-walk
steps: 16
seed: 0
num_envs: 2
algo:
  name: ppo
  lr: 0.003
  gamma: 0.95
  schedule: linear
  target_kl: 0.01
  gae_lambda: 0.85
  horizon: 8
  epochs: 4
  minibatches: 1
  granularity: transition
  advantage_filter: 0.0
  priority: 0.0
  priority_beta: 0.4
  vtrace: false
  vtrace_rho: 1.0
  vtrace_c: 1.0
  cpu_offload: false
  optimizer: adam
  weight_decay: null
  clip: 0.2
  value_clip: null
  value_coef: 0.5
  entropy_coef: 0.0
  anchor: 0.0
  max_grad_norm: 1.0
  normalize_reward: true
  normalize_advantage: true
model:
  hidden: [4]
  critic_hidden: null
  activation: elu
  layer_norm: false
  memory: none
  memory_size: 64
  shared: false
  share_encoders: true
  actor_groups: [actor]
  critic_groups: [actor, privileged]
  cnn:
    groups: []
    layers: null
    features: null
    activation: relu
  sets:
    groups: []
    types: {}
    hidden: [64]
    features: 64
    activation: tanh
    layer_norm: true
    dropout: {}
  resnet:
    groups: []
    blocks: 8
    channels: 128
    features: 256
    scores: false
  encoder: null
  encoder_groups: null
  normalize_obs: true
  initial_std: 0.5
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
    stride: 0.0
    foot_tilt: 0.0
    swerve: 0.0
    alive: 0.0
  observe_errors: false
  noise: 0.0
  latency: [0.0, 0.03]
  observe_velocity: true
  model: null
  home: null
  feet: null
  kp: null
  kd: null
opponent: self
init: null
imitate: null
device: cpu
precision: fp32
compile: 'off'
threads: 1
workers: 0
worker_gpus: 0.0
worker_device: cpu
worker_timeout: 60.0
learners: 1
learner_timeout: 120.0
cluster: null
cluster_learners: false
cluster_timeout: 60.0
max_restarts: 10
subprocesses: false
checkpoint_seconds: 60.0
eval_every: null
eval_episodes: 20
