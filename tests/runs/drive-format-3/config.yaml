target: drive
steps: 300
seed: 0
num_envs: 2
algo:
  name: ppo
  lr: 0.002
  gamma: 0.98
  schedule: constant
  target_kl: 0.01
  gae_lambda: 0.9
  horizon: 16
  epochs: 2
  minibatches: 2
  granularity: trajectory
  segment: 16
  advantage_filter: 0.0
  priority: 0.8
  priority_beta: 1.0
  vtrace: true
  vtrace_rho: 1.0
  vtrace_c: 1.0
  cpu_offload: false
  optimizer: muon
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
  hidden: [8]
  critic_hidden: null
  activation: gelu
  layer_norm: false
  memory: none
  memory_size: 64
  shared: true
  share_encoders: true
  actor_groups: [ego, partners, road]
  critic_groups: [ego, partners, road]
  cnn:
    groups: []
    layers: null
    features: null
    activation: relu
  sets:
    groups: [ego, partners, road]
    types:
      road: 7
    hidden: [4]
    features: 4
    activation: relu
    layer_norm: false
    dropout: {}
  resnet:
    groups: []
    blocks: 8
    channels: 128
    features: 256
    scores: false
  encoder: null
  encoder_groups: null
  normalize_obs: false
  initial_std: 0.6
env:
  maps: null
  towns: 2
  town_seed: 0
  town_blocks: 2
  lane_width: [3.2, 4.0]
  cars: [3, 3]
  lane_per_car: 60.0
  goal_distance: [30.0, 100.0]
  goal_radius: 2.0
  trip_seconds: 30.0
  world_seconds: 300.0
  incidents: stop
  wreck_seconds: 2.0
  dynamics: classic
  actions: continuous
  step_seconds: 0.2
  partners: 2
  segments: 4
  road_types: [lane, road_edge]
  rewards:
    goal: [1.0, 1.0]
    progress: [1.0, 1.0]
    collision: [0.5, 2.0]
    offroad: [0.5, 2.0]
    comfort: [0.0, 0.05]
    wrong_way: [0.1, 0.3]
    centring: [0.0, 0.04]
    reversing: [0.0, 0.05]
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
